//! `warmwire capture`: a running process's frames, as pcapng.

mod drops;
mod pcapng;

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use clap::value_parser;
use warmwire_host::stats::{CaptureReader, ObserveError, Observer, descriptors};

use self::drops::Drops;
use crate::report;
use crate::stat::{PATIENCE, why_silent};

/// The queue holds 5 ms at 10 Gbit/s.
const IDLE_SLEEP: Duration = Duration::from_millis(2);
/// tcpdump's default, which is more than any frame.
const WHOLE_FRAME: u32 = 262_144;

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  warmwire capture 1234 -w trace.pcapng
  warmwire capture 1234 -w - | tcpdump -nr -

It ends with Ctrl-C, after --count frames, or when the process does.")]
pub struct Arguments {
    /// The process
    pid: u32,
    /// The file to write, or - for standard output
    #[arg(short, long, value_name = "FILE")]
    write: PathBuf,
    /// Stop after so many frames
    #[arg(short, long, value_name = "N")]
    count: Option<u64>,
    /// Keep only so much of each frame, which loses fewer at high rates
    #[arg(short, long, value_name = "BYTES", default_value_t = WHOLE_FRAME,
          value_parser = value_parser!(u32).range(14..=i64::from(WHOLE_FRAME)))]
    snap_length: u32,
}

pub fn run(arguments: &Arguments, output: &mut impl Write) -> anyhow::Result<ExitCode> {
    let (pid, path) = (arguments.pid, &arguments.write);
    let to_output = path.as_os_str() == "-";
    ensure!(
        !to_output || !io::stdout().is_terminal(),
        "a capture is not text: name a file, or add `| tcpdump -nr -`"
    );
    let attach = || {
        let observer = Observer::open(pid, &descriptors(pid)?)?;
        Ok((observer.capture(arguments.snap_length, PATIENCE)?, observer))
    };
    let (mut frames, observer) = match attach() {
        Ok(attached) => attached,
        Err(ObserveError::NoSegment) => bail!("process {pid}: {}", why_silent(pid)),
        Err(error) => bail!("process {pid}: {error}"),
    };
    let mut file;
    let output: &mut dyn Write = if to_output {
        output
    } else {
        // The frames are the program's own data.
        let opened = File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(path);
        file = BufWriter::new(opened.with_context(|| format!("cannot write {path:?}"))?);
        &mut file
    };
    catch_interrupts();
    let before = Drops::read(&observer);
    report(format_args!("capturing from process {pid}"));
    let count = copy(arguments, &observer, &mut frames, output)?;
    if let Some(drops) = before.and_then(|before| Drops::read(&observer)?.since(&before)) {
        report(format_args!(
            "meanwhile the library dropped datagrams: {drops}"
        ));
    }
    report(format_args!(
        "{count} frames captured, {} dropped",
        frames.dropped()
    ));
    Ok(ExitCode::SUCCESS)
}

fn copy(
    arguments: &Arguments,
    observer: &Observer,
    frames: &mut CaptureReader,
    output: &mut dyn Write,
) -> anyhow::Result<u64> {
    let mut writer = pcapng::Writer::new(output, arguments.snap_length)?;
    let (mut count, mut ended) = (0, false);
    while arguments.count != Some(count) && !INTERRUPTED.load(Relaxed) {
        if let Some(frame) = frames.take()? {
            writer.write(&frame)?;
            count += 1;
        } else if ended {
            break;
        } else {
            writer.flush()?;
            ended = observer.has_ended();
            std::thread::sleep(IDLE_SLEEP);
        }
    }
    writer.flush()?;
    Ok(count)
}

/// The first signal lets the file end on a whole frame. A second one kills.
fn catch_interrupts() {
    extern "C" fn note(_: libc::c_int) {
        INTERRUPTED.store(true, Relaxed);
    }
    for signal in [libc::SIGINT, libc::SIGTERM] {
        // SAFETY: zeroes make a valid action, and the handler only stores to an atomic.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = note as extern "C" fn(_) as usize;
            action.sa_flags = libc::SA_RESETHAND | libc::SA_RESTART;
            libc::sigaction(signal, &action, std::ptr::null_mut());
        }
    }
}
