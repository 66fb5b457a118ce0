//! From variables to settings.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use super::alias::{self, Alias};
use super::{
    ALL, Complaint, Configuration, Execution, Origin, Setting, Settings, environment, libvma,
    looks_like_ours, onload, value,
};

/// The outcome of reading an environment.
#[derive(Clone, Debug)]
pub struct Reading {
    /// The settings in effect.
    pub settings: Settings,
    /// The variables that were ignored, and why.
    pub complaints: Vec<Complaint>,
    configuration: Configuration,
    from_variable: [Option<Origin>; ALL.len()],
    execution: Execution,
}

/// Names and values.
struct Variables<'a>(Vec<(&'a OsStr, &'a OsStr)>);

impl Reading {
    /// Reads this process's environment.
    pub fn from_env() -> Reading {
        Reading::new(&environment::our_variables(), environment::execution())
    }

    /// Reads `variables`, which are names and values. Those of other programs are passed over.
    pub fn new(variables: &[(impl AsRef<OsStr>, impl AsRef<OsStr>)], execution: Execution) -> Self {
        let mut reading = Reading {
            settings: Settings::default(),
            complaints: Vec::new(),
            configuration: Configuration::default(),
            from_variable: Default::default(),
            execution,
        };
        if !variables.is_empty() {
            let pairs = variables
                .iter()
                .map(|(name, text)| (name.as_ref(), text.as_ref()));
            reading.read(Variables(pairs.collect()));
            reading.settings = reading.configuration.settings.clone();
        }
        reading
    }

    /// Every setting in effect.
    pub fn configuration(&self) -> &Configuration {
        &self.configuration
    }

    /// The value that `setting` has. It is outside text: escape it for a terminal.
    pub fn show(&self, setting: &Setting) -> String {
        setting.show_in(&self.configuration)
    }

    /// Each setting with the origin of its value, in the table's order.
    pub fn origins(&self) -> impl Iterator<Item = (&'static Setting, Origin)> {
        ALL.iter()
            .zip(&self.from_variable)
            .map(|(setting, from_variable)| {
                let origin = match from_variable {
                    Some(origin) => origin.clone(),
                    None if self.show(setting) == setting.show(&Settings::default()) => {
                        Origin::Default
                    }
                    None => Origin::Profile(self.configuration.profile),
                };
                (setting, origin)
            })
    }

    fn read(&mut self, mut variables: Variables<'_>) {
        if (variables.theirs(onload::PREFIXES, onload::LOAD_ENV)).is_some_and(|(_, it)| it == "0") {
            (variables.0).retain(|(name, _)| !name.as_bytes().starts_with(b"EF_"));
        }
        // In the table's order, which has the profile first, so that a variable beats it.
        for (index, setting) in ALL.iter().enumerate() {
            let implied = self.imply(setting, &variables);
            let mut aliases = alias::all().filter(|(alias, _)| alias.ours == setting.name);
            let given = match variables.get("", setting.name) {
                Some(text) => self.apply(setting, text),
                None => aliases
                    .find_map(|(it, prefixes)| Some((it, variables.theirs(prefixes, it.theirs)?)))
                    .and_then(|(alias, (name, text))| self.translate(setting, alias, name, text)),
            };
            self.from_variable[index] = given.or(implied);
        }
        self.choose_rules(&variables);
        let mut meaningless = Vec::new();
        for &(name, _) in &variables.0 {
            if looks_like_ours(name.as_bytes()) && !ALL.iter().any(|known| name == known.name) {
                self.complaints.push(Complaint::unknown(name));
            } else if alias::is_theirs(name.as_bytes()) && !alias::has_meaning(name.as_bytes()) {
                meaningless.push(name);
            }
        }
        if !meaningless.is_empty() {
            self.complaints.push(Complaint::meaningless(&meaningless));
        }
    }

    /// Applies what a libvma profile sets beyond the profile of ours that stands for it.
    fn imply(&mut self, setting: &Setting, variables: &Variables<'_>) -> Option<Origin> {
        let (name, spec) = variables.theirs(libvma::PREFIXES, libvma::SPEC)?;
        let is_implied = setting.name == "WARMWIRE_TCP_NODELAY" && libvma::implies_nodelay(spec);
        self.configuration.tcp_nodelay |= is_implied;
        is_implied.then_some(Origin::Translated(name))
    }

    fn apply(&mut self, setting: &Setting, text: &OsStr) -> Option<Origin> {
        if setting.needs_trust && !self.trusts(setting.name) {
            return None;
        }
        if setting.set(&mut self.configuration, text) {
            return Some(Origin::Environment);
        }
        let kept = self.show(setting);
        self.complaints.push(Complaint::invalid(
            setting.name,
            text,
            setting.values,
            &kept,
        ));
        None
    }

    fn translate(
        &mut self,
        setting: &Setting,
        alias: &Alias,
        name: String,
        text: &OsStr,
    ) -> Option<Origin> {
        if setting.needs_trust && !self.trusts(&name) {
            return None;
        }
        if (alias.translate)(text).is_some_and(|ours| setting.set(&mut self.configuration, &ours)) {
            return Some(Origin::Translated(name));
        }
        let kept = format!("{}={}", setting.name, self.show(setting));
        self.complaints
            .push(Complaint::invalid(&name, text, alias.values, &kept));
        None
    }

    fn choose_rules(&mut self, variables: &Variables<'_>) {
        if let Some((name, id)) = variables.theirs(libvma::PREFIXES, libvma::APPLICATION_ID)
            && self.trusts(&name)
        {
            self.configuration.application_id = Some(id.to_string_lossy().into());
        }
        let switches = [
            (libvma::PREFIXES, libvma::OFFLOADED_SOCKETS, true),
            (onload::PREFIXES, onload::TCP, true),
            (onload::PREFIXES, onload::DONT_ACCELERATE, false),
        ];
        for (prefixes, stem, offloads) in switches {
            let Some((name, text)) = variables.theirs(prefixes, stem) else {
                continue;
            };
            // A mistyped value must not cause more to be offloaded than was meant.
            let given = value::word(value::SWITCH, text);
            self.configuration.offloaded_sockets &= given == Some(offloads);
            if given.is_none() {
                let kept = value::word_for(value::SWITCH, &!offloads);
                (self.complaints).push(Complaint::invalid(&name, text, "`0` or `1`", kept));
            }
        }
    }

    fn trusts(&mut self, name: &str) -> bool {
        if self.execution == Execution::Secure {
            self.complaints.push(Complaint::untrusted(name));
        }
        self.execution == Execution::Ordinary
    }
}

impl<'a> Variables<'a> {
    /// An empty value is the same as none.
    fn get(&self, prefix: &str, stem: &str) -> Option<&'a OsStr> {
        let is_named =
            |name: &OsStr| name.as_bytes().strip_prefix(prefix.as_bytes()) == Some(stem.as_bytes());
        let (_, text) = self.0.iter().find(|(name, _)| is_named(name))?;
        Some(value::unwrap(text)).filter(|text| !text.is_empty())
    }

    /// The full name and the value of another library's variable.
    fn theirs(&self, prefixes: &[&str], stem: &str) -> Option<(String, &'a OsStr)> {
        prefixes.iter().find_map(|prefix| {
            self.get(prefix, stem)
                .map(|text| (format!("{prefix}{stem}"), text))
        })
    }
}
