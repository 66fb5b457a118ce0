//! Test hosts behind the real `ufw`, with its settings in a directory of the test's.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::{Mutex, PoisonError};

use tempfile::TempDir;
use warmwire_harness::{Host, Process};

/// Puts `host` behind ufw's default rules, for IPv4 and IPv6, after `ufw allow PORT` for each port.
#[track_caller]
pub fn behind_ufw(host: &Host, ports: &[u16]) {
    let orders = ports.iter().map(|port| format!("allow {port}"));
    behind_ufw_after(host, orders.collect());
}

/// The same after any orders, such as `limit 22`. ufw takes about a second, so it runs once for each
/// list of them, and its rules are copied.
#[track_caller]
pub fn behind_ufw_after(host: &Host, orders: Vec<String>) {
    const COMMANDS: [&str; 2] = ["iptables", "ip6tables"];
    static SAVED: Mutex<BTreeMap<Vec<String>, [String; 2]>> = Mutex::new(BTreeMap::new());
    let mut saved = SAVED.lock().unwrap_or_else(PoisonError::into_inner);
    let rules = saved.entry(orders).or_insert_with_key(|orders| {
        let model = Host::new();
        let ufw = Ufw::new(&model);
        orders.iter().for_each(|order| ufw.run(order));
        ufw.run("--force enable");
        COMMANDS.map(|command| model.sh(&format!("{command}-save")))
    });
    let rules = rules.clone();
    drop(saved);
    for (command, rules) in COMMANDS.into_iter().zip(rules) {
        assert!(rules.contains(":INPUT DROP"), "ufw is off: {rules}");
        let mut restore = Process::spawn(&mut host.command(format!("{command}-restore")));
        (restore.stdin().write_all(rules.as_bytes())).expect("it reads its input");
        restore.wait().success();
    }
}

/// The `ufw` command of one host.
pub struct Ufw<'a> {
    host: &'a Host,
    directory: TempDir,
}

impl<'a> Ufw<'a> {
    /// As the package leaves it: disabled.
    #[track_caller]
    pub fn new(host: &'a Host) -> Self {
        let directory = TempDir::with_prefix("warmwire-ufw-").expect("a temporary directory");
        // Its sysctl file is the machine's, which may name settings of the whole machine.
        host.sh(&format!(
            "cd {}; mkdir -p etc/default etc/ufw/applications.d lib/ufw
             cp /usr/share/ufw/iptables/*.rules /usr/share/ufw/ufw.conf etc/ufw
             grep -v -e ^IPT_SYSCTL= -e ^IPT_MODULES= /etc/default/ufw >etc/default/ufw
             echo 'IPT_MODULES=\"\"' >>etc/default/ufw",
            directory.path().display()
        ));
        Self { host, directory }
    }

    /// Runs `ufw ARGUMENTS`, such as `allow 80/tcp` or `--force enable`.
    #[track_caller]
    pub fn run(&self, arguments: &str) {
        let directory = self.directory.path().display();
        (self.host).sh(&format!(
            "ufw --rootdir=/ --datadir={directory} {arguments}"
        ));
    }
}
