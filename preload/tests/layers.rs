//! The library's layers depend on each other in one direction only.

use std::fs;
use std::path::{Path, PathBuf};

/// From the top. Modules in one row may not use each other.
const LAYERS: [&[&str]; 9] = [
    &["entry"],
    &["calls"],
    &["engine"],
    &["tcp", "local", "udp"],
    &["transport"],
    &["lane"],
    &["readiness"],
    &["descriptors"],
    &["sys"],
];
/// The row of the transports, which only the engine may name.
const TRANSPORTS: usize = 3;

fn row(module: &str) -> Option<usize> {
    LAYERS.iter().position(|row| row.contains(&module))
}

/// What is wrong with a file, whose path is relative to `src`.
fn faults(path: &Path, text: &str) -> Vec<String> {
    let parts: Vec<_> = path.iter().filter_map(|part| part.to_str()).collect();
    let (layer, mut faults) = (parts[0], Vec::new());
    let Some(own) = row(layer) else {
        return vec![format!("{layer} is not one of the layers")];
    };
    let code = text.lines().map(|line| line.split("//").next().unwrap());
    let code: String = code.collect::<Vec<_>>().join("\n");
    for rest in code.split("crate::").skip(1) {
        let used = rest.split(|c: char| !c.is_alphanumeric()).next().unwrap();
        let is_allowed = |other| other > own && (other != TRANSPORTS || layer == "engine");
        if used != layer && !row(used).is_some_and(is_allowed) {
            faults.push(format!("uses crate::{used}"));
        }
    }
    let depth = parts.len() - usize::from(parts.last() == Some(&"mod.rs"));
    let outside_tests = code.split("#[cfg(test)]").next().unwrap();
    // A glob is an inline module's way to its own file.
    if outside_tests
        .replace("super::*", "")
        .contains(&"super::".repeat(depth))
    {
        faults.push("reaches another layer through super".into());
    }
    if code.contains("asm!") && !path.starts_with("sys/arch") {
        faults.push("has assembly outside sys/arch".into());
    }
    let is_shared_type = |rest: &str| {
        ["Instant;", "Icmp;", "Flow;"]
            .iter()
            .any(|it| rest.starts_with(it))
    };
    if layer != "tcp" && !code.split("warmwire_stack::").skip(1).all(is_shared_type) {
        faults.push("uses the TCP stack".into());
    }
    faults
}

fn sources(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|it| it.unwrap().path());
    let within = |path: PathBuf| match path.is_dir() {
        true => sources(&path),
        false => vec![path],
    };
    paths.flat_map(within).collect()
}

#[test]
fn no_module_uses_one_above_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut found = Vec::new();
    let files = sources(&root);
    assert!(files.len() > LAYERS.len());
    for file in files.iter().filter(|file| !file.ends_with("src/lib.rs")) {
        let (path, text) = (file.strip_prefix(&root).unwrap(), fs::read_to_string(file));
        let faults = faults(path, &text.unwrap()).into_iter();
        found.extend(faults.map(|fault| format!("{} {fault}", path.display())));
    }
    assert_eq!(found, [""; 0]);
}

#[test]
fn each_way_around_the_layers_is_noticed() {
    let cases = [
        ("lane/mod.rs", "use crate::engine::Process;"),
        ("lane/mod.rs", "use crate::{engine, sys};"),
        ("lane/mod.rs", "use super::engine;"),
        ("lane/guard.rs", "super::super::engine::warm()"),
        ("calls/poll.rs", "use crate::tcp::Tcp;"),
        ("calls/poll.rs", "use warmwire_stack::Stack;"),
        ("entry/fork.rs", "naked_asm!(\"ret\")"),
        ("util/mod.rs", ""),
    ];
    for (path, text) in cases {
        assert_eq!(faults(Path::new(path), text).len(), 1, "{path}: {text}");
    }
    let fine = "use super::Port;\nuse crate::sys::now;";
    assert_eq!(faults(Path::new("lane/guard.rs"), fine), [""; 0]);
}
