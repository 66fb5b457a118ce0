//! Runs a program above a model of a ConnectX card. `docs/connectx.md` is the manual.
//!
//! The program loads the system's own libibverbs and libmlx5. This process stands where the kernel
//! and the card would: `program` catches the libraries' system calls, `driver` answers them, and
//! `card` works on the queues that they set up, in the program's memory.

mod card;
mod driver;
mod journal;
mod options;
mod program;

use std::process::ExitCode;
use std::sync::mpsc;

use anyhow::Context;
use clap::Parser;

use driver::Driver;
use journal::Journal;
use options::Options;
use program::{DeviceFiles, Listener, Signals};

/// The model rejected something, or failed. As with `env` and `timeout`, it is 125.
const MODEL_FAILURE: u8 = 125;

fn main() -> ExitCode {
    // Without the card, the program would wait for ever.
    std::panic::set_hook(Box::new(|panic| fail(&panic)));
    match run(Options::parse()) {
        Ok(status) => status.into(),
        Err(error) => fail(&format_args!("{error:#}")),
    }
}

fn fail(cause: &dyn std::fmt::Display) -> ! {
    eprintln!("with-connectx: {cause}");
    std::process::exit(MODEL_FAILURE.into())
}

fn run(options: Options) -> anyhow::Result<u8> {
    let journal = Journal::open(options.log.as_deref())?;
    let files = DeviceFiles::mount().context(
        "cannot make /dev/infiniband in a mount namespace; \
         be root, or run under `unshare --map-root-user --net`",
    )?;
    let signals = Signals::block();
    let (stop, stopper) = rustix::pipe::pipe_with(rustix::pipe::PipeFlags::CLOEXEC)?;
    let (give, take) = mpsc::channel();
    let (options, journal) = (&options, &journal);
    let status = std::thread::scope(|scope| {
        // Started first, so that the filter does not apply to it.
        scope.spawn(move || {
            if let Ok(listener) = take.recv()
                && let Err(error) = Driver::new(options, journal, files, listener)
                    .and_then(|driver| driver.serve(stop))
            {
                fail(&format_args!("{error:#}"));
            }
        });
        let (_stopper, give) = (stopper, give);
        give.send(Listener::install()?)?;
        program::run(options, &signals)
    })?;
    Ok(if journal.has_rejected() {
        MODEL_FAILURE
    } else {
        status
    })
}
