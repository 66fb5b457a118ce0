//! `warmwire completions` and `warmwire manual`, both made from the command's own definition.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::{Command, CommandFactory};
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};
use warmwire_host::settings::{ALL, Settings};

use crate::Invocation;

#[derive(clap::Args)]
#[command(after_help = "\
Example:
  source <(warmwire completions bash)")]
pub struct Completions {
    /// The shell
    shell: clap_complete::Shell,
}

#[derive(clap::Args)]
#[command(after_help = "\
Example:
  warmwire manual ~/.local/share/man/man1")]
pub struct Pages {
    /// Where to put warmwire.1 and a page for each command
    directory: PathBuf,
}

pub fn completions(arguments: &Completions, output: &mut impl Write) -> anyhow::Result<ExitCode> {
    // The generator panics if it cannot write, and offers hidden commands too.
    let whole = Invocation::command();
    let mut offered = Command::new("warmwire")
        .version(env!("CARGO_PKG_VERSION"))
        .subcommands(visible(&whole).cloned());
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut offered, "warmwire", &mut script);
    output.write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}

pub fn pages(arguments: &Pages) -> anyhow::Result<ExitCode> {
    let directory = &arguments.directory;
    std::fs::create_dir_all(directory).with_context(|| format!("cannot make {directory:?}"))?;
    let mut whole = Invocation::command().disable_help_subcommand(true);
    whole.build();
    let nested = visible(&whole).flat_map(visible);
    for command in visible(&whole).chain(nested).chain([&whole]) {
        let man = Man::new(command.clone()).source(concat!("warmwire ", env!("CARGO_PKG_VERSION")));
        let mut page = Vec::new();
        man.render_title(&mut page)?;
        man.render_name_section(&mut page)?;
        man.render_synopsis_section(&mut page)?;
        man.render_options_section(&mut page)?;
        if command.has_subcommands() {
            man.render_subcommands_section(&mut page)?;
        }
        if command.get_name() == whole.get_name() {
            environment().to_writer(&mut page)?;
        }
        examples(command).to_writer(&mut page)?;
        let path = directory.join(man.get_filename());
        std::fs::write(&path, page).with_context(|| format!("cannot write {path:?}"))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn visible(command: &Command) -> impl Iterator<Item = &Command> {
    command
        .get_subcommands()
        .filter(|command| !command.is_hide_set())
}

fn environment() -> Roff {
    let mut roff = Roff::new();
    roff.control("SH", ["ENVIRONMENT"]);
    for setting in ALL {
        let default = setting.show(&Settings::default());
        let text = format!(
            "{} Values: {}. Default: {default}.",
            setting.help, setting.values
        );
        roff.control("TP", [])
            .text([bold(setting.name)])
            .text([roman(text.replace('`', ""))]);
    }
    roff
}

fn examples(command: &Command) -> Roff {
    let text = command
        .get_after_help()
        .map(ToString::to_string)
        .unwrap_or_default();
    let mut roff = Roff::new();
    roff.control("SH", ["EXAMPLES"]).control("nf", []);
    for line in text.lines().skip(1) {
        roff.text([roman(line.trim_start())]);
    }
    roff.control("fi", []);
    roff
}
