//! Each way of installing, away from the checkout, ends by offloading a program.

use std::path::Path;
use std::process::Command;

use warmwire_harness::{Backend, library, run};

use crate::scene::{OFFLOADED, Scene, repository};

/// With no more capabilities than the manual grants.
fn assert_offloads(scene: &Scene, command: &Path, home: &Path) {
    let confined = || {
        let mut confined = scene.net.client.command("setpriv");
        confined
            .args(["--bounding-set", "-all,+net_raw,+net_admin"])
            .current_dir("/");
        confined
            .env("HOME", home)
            .env_remove("XDG_CACHE_HOME")
            .env_remove("LD_LIBRARY_PATH");
        confined
    };
    let (client, _) = scene.start(confined().arg(command).arg("run"), 1);
    assert_eq!(client.wait().success().stdout, OFFLOADED);

    let path = run(confined().arg(command).arg("library")).success().stdout;
    assert!(Path::new(path.trim()).starts_with(home), "{path}");
    let mut redis = scene.net.server.command("redis-server");
    let _redis = scene
        .net
        .server
        .serve(redis.args(["--protected-mode", "no", "--save", ""]), 6379);
    let before = scene.net.client.tcp_counters();
    let mut ping = confined();
    ping.args(["env", &format!("LD_PRELOAD={}", path.trim())]);
    assert_eq!(
        run(ping.args(["redis-cli", "-h", "198.51.100.2", "-r", "100", "ping"]))
            .success()
            .stdout,
        "PONG\n".repeat(100)
    );
    Backend::Packet.assert_carried(scene.net.client.tcp_counters() - before);
}

#[test]
fn the_debian_package_is_whole_and_needs_no_libibverbs() {
    if Command::new("dpkg-shlibdeps")
        .arg("--version")
        .output()
        .is_err()
    {
        return warmwire_harness::skip("this is not Debian or Ubuntu");
    }
    let root = tempfile::tempdir().unwrap();
    let mut build = Command::new(repository().join("packaging/deb"));
    build
        .arg("--from")
        .arg(library("warmwire").parent().unwrap())
        .arg(root.path());
    let package = run(&mut build).success().stdout;
    let dpkg = |option| {
        let mut dpkg = Command::new("dpkg-deb");
        dpkg.args([option, package.trim()]);
        dpkg
    };
    let depends = run(dpkg("--field").arg("Depends")).success().stdout;
    assert!(
        depends.contains("libc6") && !depends.contains("verbs"),
        "{depends}"
    );
    let recommends = run(dpkg("--field").arg("Recommends")).success().stdout;
    assert_eq!(recommends, "ibverbs-providers\n");
    run(dpkg("--extract").arg(root.path())).success();
    let usr = root.path().join("usr");
    for file in [
        "man/man1/warmwire.1.gz",
        "man/man1/warmwire-stat.1.gz",
        "man/man1/warmwire-bench-verify.1.gz",
        "bash-completion/completions/warmwire",
    ] {
        assert!(usr.join("share").join(file).metadata().unwrap().len() > 0);
    }
    let scene = Scene::with_header(Backend::Packet, &usr.join("include"));
    assert_offloads(&scene, &usr.join("bin/warmwire"), root.path());
}

/// It needs the network for cargo's index, and builds what is committed from nothing.
#[test]
#[ignore = "takes minutes: cargo test -p warmwire --test offloaded -- --ignored"]
fn cargo_install_alone_gives_a_working_command() {
    let home = tempfile::tempdir().unwrap();
    let mut install = Command::new("timeout");
    install.args([
        "1800",
        env!("CARGO"),
        "install",
        "--locked",
        "warmwire",
        "--git",
    ]);
    install
        .arg(format!("file://{}", repository().display()))
        .arg("--root")
        .arg(home.path());
    install
        .current_dir(&home)
        .env_remove("EMBED_LIBWARMWIRE")
        .env_remove("CARGO_TARGET_DIR");
    // Optimising would take most of the time, and is not at stake.
    install
        .env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0")
        .env("CARGO_PROFILE_RELEASE_LTO", "off")
        .env("CARGO_PROFILE_RELEASE_DEBUG", "false");
    assert!(install.status().unwrap().success());
    assert_offloads(
        &Scene::new(Backend::Packet),
        &home.path().join("bin/warmwire"),
        home.path(),
    );
}
