//! What the library shows the dynamic loader.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use warmwire_harness::{library, run};

fn exports(file: &Path) -> BTreeSet<String> {
    let listing = run(Command::new("nm").args(["-D", "--defined-only"]).arg(file)).success();
    let rows = listing.stdout.lines();
    let symbols = rows.filter_map(|row| row.rsplit(' ').next()?.split('@').next());
    symbols.map(str::to_owned).collect()
}

fn our_libc() -> String {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let mut words = maps.split_whitespace();
    let libc = words.find(|word| word.ends_with("/libc.so.6"));
    libc.expect("glibc").to_owned()
}

#[test]
fn the_library_exports_nothing_but_its_hooks_and_its_c_api() {
    let ours = exports(&library("libwarmwire.so"));
    assert!(ours.contains("connect") && ours.contains("epoll_wait"));
    let libc = exports(Path::new(&our_libc()));
    let header = include_str!("../../../../packaging/warmwire.h");
    let is_declared = |name: &str| name.starts_with("warmwire_") && header.contains(name);
    // Some are newer than the installed liburing.
    let is_liburings = |name: &str| name.trim_start_matches('_').starts_with("io_uring_");
    let others = ours.difference(&libc);
    let others = others.filter(|name| !is_declared(name) && !is_liburings(name));
    assert_eq!(others.collect::<Vec<_>>(), [""; 0]);
}

/// glibc's may call the program's allocator, which a hook or its signal handler must never do.
#[test]
fn the_library_finds_its_thread_locals_without_the_loader() {
    let mut nm = Command::new("nm");
    nm.args(["-D", "--undefined-only"]);
    let imports = run(nm.arg(library("libwarmwire.so"))).success().stdout;
    assert!(imports.contains("dlsym") && !imports.contains("__tls_get_addr"));
}

/// The hooks are some of the few functions whose names carry no hash.
#[test]
fn the_hot_hooks_lie_before_the_others() {
    let mut nm = Command::new("nm");
    nm.args(["-D", "--defined-only", "--numeric-sort", "--just-symbols"]);
    let listing = run(nm.arg(library("libwarmwire.so"))).success().stdout;
    let list = include_str!("../../../../preload/hot-functions.txt");
    let is_hot = |name: &&str| list.lines().any(|line| line == *name);
    let first: Vec<_> = listing.lines().take_while(is_hot).collect();
    assert!(first.contains(&"connect"), "{first:?}");
    assert_eq!(first.len(), listing.lines().filter(is_hot).count());
}
