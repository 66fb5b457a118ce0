//! A preloaded Python script, and kernel servers for it on the other host.

use std::net::TcpListener;
use std::process::Command;

use serde_json::Value;
use warmwire_harness::{Process, SERVER_V4, once_free, run};

use crate::scene::{Scene, warmwire};

/// `unusual` sets an option that the library lacks, and `done` waits for the end of the input.
const OPENING: &str = "
import ctypes, errno, os, signal, subprocess, sys, time
from socket import *
FAR, OTHER = ('198.51.100.2', 7000), ('198.51.100.2', 7002)
def unusual(s):
    s.setsockopt(IPPROTO_IP, IP_OPTIONS, bytes([1, 1, 1, 0]))
    return s
def sandbox():
    assert ctypes.CDLL(None).unshare(0x400) == 0  # CLONE_FILES
def done():
    print('done', flush=True)
    sys.stdin.read()
";

pub struct Script {
    pub process: Process,
    _other: TcpListener,
}

impl Script {
    /// Returns once the script has called `done`.
    pub fn start(scene: &Scene, launcher: &mut Command, script: &str) -> Self {
        let bind = || TcpListener::bind((SERVER_V4, 7002));
        let _other = once_free(|| scene.net.server.enter(bind));
        launcher.args(["/usr/bin/python3", "-c", &format!("{OPENING}{script}")]);
        let mut process = Process::spawn(launcher);
        process.wait_for_output("done\n");
        Self { process, _other }
    }

    pub fn stat(&self, format: &str) -> String {
        let pid = self.process.id().to_string();
        run(&mut warmwire(&["stat", format, &pid])).success().stdout
    }

    /// Its family's totals, each like `2 left_to_kernel rule line 1`.
    pub fn totals(&self) -> Vec<String> {
        let report: Value = serde_json::from_str(&self.stat("--json")).unwrap();
        let family = &report["families"][0];
        assert_eq!(family["family"], report["processes"][0]["family"]);
        let rows = family["by_reason"].as_array().unwrap().iter().map(|row| {
            let words = ["outcome", "reason", "name"].map(|key| row[key].as_str());
            let words: Vec<_> = words.into_iter().flatten().collect();
            format!("{} {}", row["count"], words.join(" "))
        });
        let offloaded = format!("{} offloaded", family["connections"]["offloaded"]);
        [offloaded].into_iter().chain(rows).collect()
    }
}
