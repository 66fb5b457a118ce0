//! Finding `libwarmwire.so`, and making a command load it.

mod embedded;

use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, ensure};

pub const NAME: &str = "libwarmwire.so";

#[derive(clap::Args)]
#[command(after_help = "\
Example:
  LD_PRELOAD=$(warmwire library) redis-server")]
pub struct Arguments {}

pub fn run(output: &mut impl Write) -> anyhow::Result<ExitCode> {
    output.write_all(&[find()?.as_os_str().as_bytes(), b"\n"].concat())?;
    Ok(ExitCode::SUCCESS)
}

/// The library that belongs to this command: the one inside it, or else the one beside it, as in
/// a build directory, or in the `lib` directory that goes with its `bin`.
pub fn find() -> anyhow::Result<PathBuf> {
    if !embedded::LIBRARY.is_empty() {
        return embedded::extract(embedded::LIBRARY);
    }
    let command = std::env::current_exe().context("cannot tell where this command is")?;
    let places = [
        command.with_file_name(NAME),
        command.with_file_name("../lib").join(NAME),
    ];
    places
        .iter()
        .find_map(|path| path.canonicalize().ok())
        .with_context(|| {
            format!(
                "{NAME} is not beside {command:?}: run `cargo build --release`, or install with \
             `EMBED_LIBWARMWIRE=1 cargo install`"
            )
        })
}

/// The library that the user named, or else our own.
pub fn choose(named: Option<&Path>) -> anyhow::Result<PathBuf> {
    let Some(named) = named else {
        return find();
    };
    let path = named
        .canonicalize()
        .with_context(|| format!("cannot use the library {named:?}"))?;
    ensure!(path.is_file(), "the library {named:?} is not a file");
    Ok(path)
}

/// Adds `library` to what `command` preloads. It goes last, so that a tracer or a sanitizer that
/// was already there still sees the program's calls.
pub fn preload(command: &mut Command, library: &Path) -> anyhow::Result<()> {
    let bytes = library.as_os_str().as_bytes();
    ensure!(
        !bytes.contains(&b':'),
        "the loader cannot preload {library:?}, whose path has a colon: move it"
    );
    let mut entry = library.as_os_str();
    if let (true, Some(directory), Some(name)) =
        (bytes.contains(&b' '), library.parent(), library.file_name())
    {
        // The loader splits LD_PRELOAD at spaces, but not its search path.
        let mut search = OsString::from(directory);
        if let Some(others) = std::env::var_os("LD_LIBRARY_PATH").filter(|path| !path.is_empty()) {
            search.extend([":".as_ref(), others.as_os_str()]);
        }
        command.env("LD_LIBRARY_PATH", search);
        entry = name;
    }
    // Two copies of the library would each take the other for libc.
    let mut list = other_preloads(entry);
    list.push(entry);
    command.env("LD_PRELOAD", list);
    Ok(())
}

/// Keeps the library out of `command`, and leaves whatever else is preloaded.
pub fn exclude(command: &mut Command) {
    command.env("LD_PRELOAD", other_preloads(NAME.as_ref()));
}

/// The entries of our own `LD_PRELOAD` but for `entry` and the library, each followed by a colon.
fn other_preloads(entry: &OsStr) -> OsString {
    let present = std::env::var_os("LD_PRELOAD").unwrap_or_default();
    let mut list = OsString::new();
    for other in present.as_bytes().split(|byte| b": ".contains(byte)) {
        if !other.is_empty() && !other.ends_with(NAME.as_bytes()) && other != entry.as_bytes() {
            list.extend([OsStr::from_bytes(other), ":".as_ref()]);
        }
    }
    list
}
