//! `warmwire config`: the settings that a program started from this environment would have.

use std::io::Write;
use std::process::ExitCode;

use serde_json::{Value, json};
use warmwire_host::rules::{Rule, Rules, RulesError};
use warmwire_host::settings::{Complaint, Origin, Reading, Settings};

use crate::{report, table};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  WARMWIRE_PROFILE=latency warmwire config
  WARMWIRE_RULES=libvma.conf warmwire config --program nginx
  warmwire config --json | jq '.settings[] | select(.origin != \"default\")'

The exit status is 1 if a variable is misspelt or has a bad value, or if the rule file is bad.")]
pub struct Arguments {
    /// Show only the rules that apply to this program
    #[arg(long, value_name = "NAME")]
    program: Option<String>,
    /// Print JSON, with each setting's default, valid values and help
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments, output: &mut impl Write) -> anyhow::Result<ExitCode> {
    let reading = Reading::from_env();
    let program = arguments
        .program
        .as_ref()
        .and_then(|path| path.rsplit('/').next());
    let loaded = Rules::load(&reading.settings, program);
    let both = |rules: &Rules| [rules.list(), rules.for_datagrams()].concat();
    let mut rules = loaded.as_ref().map(both).unwrap_or_default();
    rules.sort_by_key(|rule| rule.line);
    let rules = &rules[..];
    let complaints = reading.complaints.iter().map(ToString::to_string);
    let complaints: Vec<_> = complaints
        .chain(loaded.as_ref().err().map(ToString::to_string))
        .chain(loaded.as_ref().ok().and_then(Rules::notice))
        .collect();
    if arguments.json {
        writeln!(output, "{:#}", to_json(&reading, rules, &complaints))?;
    } else {
        let rows = reading.origins().map(|(setting, origin)| {
            let origin = match origin {
                Origin::Profile(profile) => format!("profile {profile}"),
                other => origin_name(other),
            };
            [setting.name.into(), reading.show(setting), origin]
        });
        table::write(output, ["SETTING", "VALUE", "FROM"], rows)?;
        if let Some(file) = loaded.as_ref().ok().and_then(Rules::file) {
            writeln!(output, "\nTCP rules in {file:?}")?;
            table::write(
                output,
                ["LINE", "RULE"],
                rules
                    .iter()
                    .map(|rule| [rule.line.to_string(), rule.to_string()]),
            )?;
        }
    }
    output.flush()?;
    complaints.iter().for_each(report);
    let rules_are_sound = matches!(loaded, Ok(_) | Err(RulesError::SwitchedOff));
    Ok(crate::status(
        rules_are_sound && !reading.complaints.iter().any(Complaint::is_mistake),
    ))
}

fn to_json(reading: &Reading, rules: &[Rule], complaints: &[String]) -> Value {
    let settings = reading.origins().map(|(setting, origin)| {
        json!({
            "name": setting.name,
            "value": reading.show(setting),
            "origin": origin_name(origin),
            "default": setting.show(&Settings::default()),
            "values": setting.values,
            "help": setting.help,
        })
    });
    let rules = rules
        .iter()
        .map(|rule| json!({ "line": rule.line, "rule": rule.to_string() }));
    json!({
        "settings": settings.collect::<Value>(),
        "rules": rules.collect::<Value>(),
        "complaints": complaints,
    })
}

fn origin_name(origin: Origin) -> String {
    match origin {
        Origin::Default => "default".into(),
        Origin::Profile(_) => "profile".into(),
        Origin::Environment => "environment".into(),
        Origin::Translated(variable) => variable,
    }
}
