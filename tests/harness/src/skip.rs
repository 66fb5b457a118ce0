//! Tests that find, while they run, that they cannot run here.
//!
//! Rust's test runner would report them as passed, and has no way to be told otherwise. So from the
//! first skip on, its output goes through a thread that corrects their lines and the totals.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, PipeReader, Write};
use std::os::fd::AsFd;
use std::sync::{Mutex, Once};
use std::thread::{self, JoinHandle};

/// Notices travel in the runner's own output, between two of these, so that they keep their order.
const NOTICE: char = '\0';
/// The notice that the process is ending.
const END: &str = "end";

static CORRECTOR: Mutex<Option<JoinHandle<()>>> = Mutex::new(None);

/// Has this test reported as ignored, with the reason, unless it fails. Call it on the test's own
/// thread, also when only a part of the test is left out.
pub fn skip(reason: &str) {
    static START: Once = Once::new();
    match thread::current().name() {
        // A benchmark, which has no runner.
        Some("main") => eprintln!("skipping: {reason}"),
        Some(test) => {
            START.call_once(|| redirect_output().expect("redirecting the runner's output"));
            notify(&format!("{test} {}", reason.replace([NOTICE, '\n'], " ")));
        }
        None => panic!("only a test's own thread can skip it: {reason}"),
    }
}

/// Writes past the runner's capture.
fn notify(text: &str) {
    let _ = rustix::io::write(io::stdout(), format!("{NOTICE}{text}{NOTICE}").as_bytes());
}

fn redirect_output() -> io::Result<()> {
    extern "C" fn finish() {
        notify(END);
        let _ = rustix::io::write(io::stdout(), b"\n");
        if let Some(corrector) = CORRECTOR.lock().ok().and_then(|mut held| held.take()) {
            let _ = corrector.join();
        }
    }
    let output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let (reader, writer) = io::pipe()?;
    rustix::stdio::dup2_stdout(writer)?;
    *CORRECTOR.lock().expect("locked nowhere else yet") =
        Some(thread::spawn(move || correct(reader, output)));
    // SAFETY: `finish` takes no argument and does not unwind.
    unsafe { libc::atexit(finish) };
    Ok(())
}

fn correct(input: PipeReader, mut output: File) {
    let mut skips = Skips::default();
    for line in BufReader::new(input).split(b'\n').map_while(Result::ok) {
        let mut text = String::new();
        for (nth, part) in String::from_utf8_lossy(&line).split(NOTICE).enumerate() {
            match (nth % 2, part) {
                (0, _) => text += part,
                (_, END) => return drop(output.write_all(text.as_bytes())),
                _ => skips.note(part),
            }
        }
        let _ = output.write_all((skips.correct(&text).unwrap_or(text) + "\n").as_bytes());
    }
}

#[derive(Default)]
struct Skips {
    reasons: HashMap<String, String>,
    /// The test that skipped last, until a result is printed.
    latest: Option<String>,
}

impl Skips {
    fn note(&mut self, notice: &str) {
        if let Some((test, reason)) = notice.split_once(' ') {
            self.reasons.entry(test.into()).or_insert(reason.into());
            self.latest = Some(test.into());
        }
    }

    /// What to print in place of one of the runner's lines, if not the line itself.
    fn correct(&mut self, line: &str) -> Option<String> {
        let plain = without_colour(line);
        if plain.starts_with("test result: ") {
            return self.correct_totals(line);
        }
        // The list of failures. A test that has failed stays failed.
        if let Some(test) = plain.strip_prefix("    ") {
            self.reasons.remove(test);
        }
        // With one thread, the runner prints a test's name before it starts, and the result alone.
        let (start, test) = match plain.as_str() {
            "ok" | "FAILED" => ("", self.latest.take().filter(|_| plain == "ok")?),
            _ => {
                let (test, result) = plain.strip_prefix("test ")?.split_once(" ... ")?;
                self.latest
                    .take_if(|latest| latest == test && result == "ok");
                (
                    plain.strip_suffix("ok").filter(|_| result == "ok")?,
                    test.into(),
                )
            }
        };
        Some(format!("{start}ignored, {}", self.reasons.get(&test)?))
    }

    fn correct_totals(&self, line: &str) -> Option<String> {
        let mut words: Vec<_> = line.split(' ').map(String::from).collect();
        let skipped = self.reasons.len() as isize;
        for (label, change) in [("passed;", -skipped), ("ignored;", skipped)] {
            let at = words.iter().position(|word| word == label)? - 1;
            words[at] = (words[at].parse::<isize>().ok()? + change).to_string();
        }
        Some(words.join(" "))
    }
}

fn without_colour(line: &str) -> String {
    let mut parts = line.split(['\x1b', '\x0f']);
    let first = parts.next().unwrap_or_default();
    let rest = parts.map(|part| match part.strip_prefix('[') {
        Some(code) => code.split_once('m').map_or("", |(_, text)| text),
        None => part.strip_prefix("(B").unwrap_or(part),
    });
    [first].into_iter().chain(rest).collect()
}
