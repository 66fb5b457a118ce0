//! A libvma user's variables and rule file, at work in the library.

use warmwire_harness::{Backend, Process};

use crate::scene::{OFFLOADED, Scene, stat};

/// Gives the client, and how many connections to the server the kernel opened.
fn start_with(rules: &str, variables: &[(&str, &str)]) -> (Process, u64, Scene) {
    let scene = Scene::new(Backend::Packet);
    std::fs::write(scene.path("libvma.conf"), rules).unwrap();
    let mut launcher = scene.env();
    launcher
        .env("VMA_CONFIG_FILE", scene.path("libvma.conf"))
        .envs(variables.iter().copied());
    let (client, _) = scene.start(&mut launcher, 1);
    // One went to loopback.
    (
        client,
        scene.net.client.tcp_counters().active_opens - 1,
        scene,
    )
}

#[test]
fn a_rule_keeps_its_sockets_on_the_kernel_and_stat_says_so() {
    let rules = "application-id sock* a\r\nuse os tcp_client 198.51.100.0/24:7000\r\n\
                 application-id sock* b\r\nuse os tcp_server 198.51.100.1:7001";
    for (id, offloaded, kept, opens) in [("a", "1 0 0 0 0\n", 3, 1), ("b", "0 0 0 1 0\n", 0, 0)] {
        let (client, kernel_opens, _scene) = start_with(rules, &[("VMA_APPLICATION_ID", id)]);
        assert!(
            client.stdout().ends_with(offloaded) && kernel_opens == opens,
            "{}",
            client.stdout()
        );
        assert!(
            stat(&client)["sockets"][kept]["reason"]
                .as_str()
                .unwrap()
                .contains("rule file")
        );
    }
}

#[test]
fn a_bad_line_is_reported_once_and_nothing_is_offloaded() {
    let (client, kernel_opens, _scene) = start_with("# ssh\nuse os tcp_server *;22\n", &[]);
    let log = client.stderr();
    assert!(
        log.lines().count() == 1 && log.contains("libvma.conf:2: expected"),
        "{log}"
    );
    assert!(client.stdout().ends_with("0 0 0 0 0\n") && kernel_opens == 1);
    assert!(
        stat(&client)["warnings"]
            .to_string()
            .contains("libvma.conf:2")
    );
}

#[test]
fn variables_without_a_meaning_get_one_line() {
    let (client, kernel_opens, _scene) = start_with(
        "",
        &[
            ("VMA_SPEC", "mcd-irq"),
            ("VMA_RX_BUFS", "1"),
            ("XLIO_TSO", "on"),
            ("EF_TCP_FASTSTART_IDLE", "0"),
        ],
    );
    assert_eq!((client.stdout().as_str(), kernel_opens), (OFFLOADED, 0));
    let log = client.stderr();
    assert!(
        log.lines().count() == 1 && log.ends_with("EF_TCP_FASTSTART_IDLE, VMA_RX_BUFS, XLIO_TSO\n"),
        "{log}"
    );
    // That profile never spins, so a connect that had to wait has slept.
    assert_eq!(stat(&client)["lanes"][0]["spin_hits"], 0);
}
