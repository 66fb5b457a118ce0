//! Hardware timestamps, from the model of a ConnectX. Its clock is not the system's, so each stamp
//! shows whose it is.

use std::net::UdpSocket;

use libc::{
    SOF_TIMESTAMPING_OPT_ID, SOF_TIMESTAMPING_OPT_TSONLY, SOF_TIMESTAMPING_OPT_TX_SWHW,
    SOF_TIMESTAMPING_RAW_HARDWARE, SOF_TIMESTAMPING_RX_HARDWARE, SOF_TIMESTAMPING_RX_SOFTWARE,
    SOF_TIMESTAMPING_SOFTWARE, SOF_TIMESTAMPING_TX_HARDWARE, SOF_TIMESTAMPING_TX_SOFTWARE,
};
use serde_json::Value;
use warmwire_e2e::{PORT, Stage};
use warmwire_harness::Backend::Verbs;
use warmwire_harness::connectx::{self, CLOCK_AHEAD};
use warmwire_harness::{PATIENCE, on_each_connectx, run, time_limit};

use crate::{listener, program_source};

on_each_connectx!(tcp_has_the_cards_stamps, udp_has_the_cards_stamps);

const ROUNDS: usize = 20;
const NUMBERED: u32 = SOF_TIMESTAMPING_OPT_ID | SOF_TIMESTAMPING_OPT_TSONLY;
const HARDWARE: u32 =
    SOF_TIMESTAMPING_RX_HARDWARE | SOF_TIMESTAMPING_TX_HARDWARE | SOF_TIMESTAMPING_RAW_HARDWARE;
const SOFTWARE: u32 =
    SOF_TIMESTAMPING_RX_SOFTWARE | SOF_TIMESTAMPING_TX_SOFTWARE | SOF_TIMESTAMPING_SOFTWARE;

/// The flags, and the clocks that the stamps of a send and of a receive must then show.
type Case = (u32, &'static [&'static str], &'static str);

const WITH_A_CLOCK: [Case; 4] = [
    (HARDWARE, &["card"], "card"),
    (SOFTWARE, &["system"], "system"),
    (HARDWARE | SOFTWARE, &["card"], "both"),
    (
        HARDWARE | SOFTWARE | SOF_TIMESTAMPING_OPT_TX_SWHW,
        &["system", "card"],
        "both",
    ),
];

/// Runs `stamps.py` in the client host. `id` gives that of a round's send.
fn check(stage: &Stage, protocol: &str, (flags, of_send, of_receive): Case, id: fn(u64) -> u64) {
    let mut client = stage.client.program("python3");
    client.args([&program_source("stamps.py"), protocol, &stage.ip()]);
    client.args([PORT.into(), flags | NUMBERED, ROUNDS as u32].map(|it| it.to_string()));
    let output = run(&mut client).success().stdout;
    assert_eq!(output.lines().count(), ROUNDS);
    for (line, index) in output.lines().zip(0..) {
        let round: Value = serde_json::from_str(line).expect("JSON");
        let number = |value: &Value| value.as_u64().expect("a number");
        let span = number(&round["start"])..number(&round["end"]);
        let clocks = |stamp: &Value| {
            let by_card = |time: u64| span.contains(&(time - CLOCK_AHEAD.as_nanos() as u64));
            match (number(&stamp["software"]), number(&stamp["hardware"])) {
                (software, 0) if span.contains(&software) => "system",
                (0, hardware) if by_card(hardware) => "card",
                (software, hardware) if span.contains(&software) && by_card(hardware) => "both",
                _ => panic!("a stamp on the wrong clock: {line}"),
            }
        };
        let mut sent = round["sent"].as_array().expect("a list").clone();
        // A slow machine may repeat a segment, and stamp it again.
        sent.retain(|stamp| stamp["id"] == id(index));
        sent.truncate(of_send.len());
        assert_eq!(
            sent.iter().map(clocks).collect::<Vec<_>>(),
            of_send,
            "{line}"
        );
        assert_eq!(clocks(&round["received"]), of_receive, "{line}");
        if of_send.ends_with(&["card"]) {
            let left = number(&sent[sent.len() - 1]["hardware"]);
            assert!(left < number(&round["received"]["hardware"]), "{line}");
        }
    }
}

fn over_tcp(cases: &[Case]) {
    let stage = Stage::client_on(Verbs);
    let _server = listener(&stage, &["serve"]);
    for &case in cases {
        check(&stage, "tcp", case, |round| 10 * round + 9);
    }
    stage.assert_carried_many(cases.len() as u64);
}

fn tcp_has_the_cards_stamps() {
    over_tcp(&WITH_A_CLOCK);
}

fn udp_has_the_cards_stamps() {
    let stage = Stage::client_on(Verbs).over_ipv6();
    let server = (stage.server.enter(|| UdpSocket::bind(stage.address))).expect("a socket");
    server.set_read_timeout(Some(PATIENCE)).expect("a timeout");
    // So that the client knows its next hop.
    let _listener = listener(&stage, &["serve"]);
    drop(stage.connect());
    for case in WITH_A_CLOCK {
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..ROUNDS {
                    let mut bytes = [0; 64];
                    let (len, client) = server.recv_from(&mut bytes).expect("a datagram");
                    server.send_to(&bytes[..len], client).expect("an echo");
                }
            });
            check(&stage, "udp", case, |round| round);
        });
    }
}

#[test]
fn without_a_clock_only_software_stamps() {
    let _limit = time_limit(PATIENCE * 2);
    connectx::rerun(&["--clock", "none"], || {
        over_tcp(&[(HARDWARE | SOFTWARE, &["system"], "system")]);
    });
}
