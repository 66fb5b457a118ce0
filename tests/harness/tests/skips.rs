//! A skipped test is reported as ignored, however the runner is asked to print.

use std::process::Command;

use warmwire_harness::run;

/// Run only by the tests below.
mod sample {
    use warmwire_harness::skip;

    #[test]
    #[ignore = "a sample for another test"]
    fn a_skips() {
        skip("there is no moon");
    }

    #[test]
    #[ignore = "a sample for another test"]
    fn b_passes() {
        println!("it ran");
    }

    #[test]
    #[ignore = "a sample for another test"]
    fn c_skips_twice() {
        skip("there is no tide");
        skip("nor a moon");
    }

    #[test]
    #[ignore = "a sample for another test"]
    fn d_skips_a_part() {
        skip("there is no boat");
        assert!(std::env::var_os("SAMPLE_FAILS").is_none());
    }
}

fn samples(options: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .args(["--ignored", "sample::"])
        .args(options.split(' '));
    command.env("TERM", "xterm");
    command
}

const STYLES: [&str; 5] = [
    "--test-threads=1",
    "--test-threads=4",
    "--test-threads=1 --nocapture",
    "--test-threads=4 --color=always",
    "--test-threads=4 --quiet",
];

#[test]
fn a_skip_is_counted_as_ignored_and_gives_its_reason() {
    for style in STYLES {
        let text = run(&mut samples(style)).success().stdout;
        assert!(
            text.contains(" 1 passed; 0 failed; 3 ignored;"),
            "{style}: {text}"
        );
        for line in [
            "test sample::a_skips ... ignored, there is no moon\n",
            "test sample::c_skips_twice ... ignored, there is no tide\n",
        ] {
            assert!(
                text.contains(line) || style.contains("quiet"),
                "{style}: {text}"
            );
        }
        assert!(text.matches("ignored, ").count() <= 3, "{style}: {text}");
    }
}

#[test]
fn a_failure_after_a_skip_is_a_failure() {
    for style in STYLES {
        let done = run(samples(style).env("SAMPLE_FAILS", "1"));
        let text = done.stdout;
        assert!(
            !done.status.success() && !text.contains("no boat"),
            "{style}: {text}"
        );
        assert!(
            text.contains(" 1 passed; 1 failed; 2 ignored;"),
            "{style}: {text}"
        );
    }
}
