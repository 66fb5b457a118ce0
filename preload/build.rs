//! Linker settings for `libwarmwire.so`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

const HOT_FUNCTIONS: &str = "hot-functions.txt";

fn main() -> io::Result<()> {
    // Run as a program, the library is its own keeper, so there is only one file to install.
    println!("cargo::rustc-cdylib-link-arg=-Wl,--entry=warmwire_keeper_entry");
    // Signal handlers, fork handlers and a thread point into it.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    // The symbols that mark the ends of a section would otherwise be exported beside the hooks.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,start-stop-visibility=hidden");

    println!("cargo::rerun-if-changed={HOT_FUNCTIONS}");
    let out = PathBuf::from(variable("OUT_DIR"));
    let script = out.join("layout.ld");
    fs::write(&script, layout(&fs::read_to_string(HOT_FUNCTIONS)?))?;
    let argument = format!("-T{}", script.display());
    match linker_takes(&argument, &out)? {
        true => println!("cargo::rustc-cdylib-link-arg={argument}"),
        false => println!(
            "cargo::warning=this linker cannot order functions, so first connects will be slower: use lld or GNU ld"
        ),
    }
    Ok(())
}

fn variable(name: &str) -> String {
    env::var(name).expect(name)
}

/// A script that puts these functions first. A call that finds the caches cold then touches fewer pages.
/// A name that no longer exists does no harm.
fn layout(list: &str) -> String {
    let names = (list.lines()).filter(|line| !line.is_empty() && !line.starts_with('#'));
    let hot: String = names
        .map(|name| format!("    *(.text.{name} .text.unlikely.{name})\n"))
        .collect();
    // valgrind finds functions only in a section with this name.
    format!("SECTIONS {{\n  .text : {{\n{hot}    *(.text .text.*)\n  }}\n}} INSERT BEFORE .fini;\n")
}

/// Links an empty library with it. gold, for one, knows no `INSERT`.
fn linker_takes(argument: &str, out: &Path) -> io::Result<bool> {
    let source = out.join("empty.rs");
    fs::write(&source, "")?;
    let flags = variable("CARGO_ENCODED_RUSTFLAGS");
    let linker = env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}"));
    let trial = Command::new(variable("RUSTC"))
        .args(["--crate-type=cdylib", "--target", &variable("TARGET")])
        .arg(format!("-Clink-arg={argument}"))
        .args(flags.split('\x1f').filter(|flag| !flag.is_empty()))
        .args(linker)
        .arg("--out-dir")
        .args([out, &source])
        .output()?;
    Ok(trial.status.success())
}
