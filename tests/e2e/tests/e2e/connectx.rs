//! Real programs on the real libibverbs and libmlx5, above the model of a ConnectX.

use warmwire_e2e::Stage;
use warmwire_e2e::servers::{curl, nginx, redis, redis_client};
use warmwire_e2e::traffic::{assert_pattern, pattern};
use warmwire_harness::Backend::Verbs;
use warmwire_harness::{Process, connectx, on_each_connectx, run};

use crate::{lanes, listener, resume};

on_each_connectx!(
    curl_downloads_from_nginx,
    redis_gives_back_values_of_every_size,
    connect_and_accept_send_no_command_to_the_kernel,
);

#[track_caller]
fn assert_on_verbs(process: &Process) {
    let lanes = lanes(process);
    assert!(
        lanes.len() == 1 && lanes[0]["backend"] == "verbs",
        "{lanes:?}"
    );
    assert_eq!(lanes[0]["ring"]["recoveries"], 0);
}

fn curl_downloads_from_nginx() {
    const LEN: usize = 20_000_000;
    for stage in Stage::each(Verbs).chain([Stage::new(Verbs, Verbs).over_ipv6()]) {
        stage.write("file", pattern(LEN));
        let nginx = nginx(&stage);
        let mut curl = curl(&stage, &stage.client, "file");
        let curl = run(curl.args(["--output", &stage.path("copy")])).success();
        assert_eq!((&*curl.stderr, &*nginx.stderr()), ("", ""));
        assert_pattern(&stage.read("copy"), LEN);
        stage.assert_carried();
        if stage.server.offloads() {
            assert_on_verbs(&nginx);
        }
    }
    let tso_requests = connectx::retired(&connectx::log(), "tso_requests");
    assert!(tso_requests.iter().sum::<u64>() > 0);
}

fn redis_gives_back_values_of_every_size() {
    let text = |len: usize| (0..len).map(move |at| char::from(b'a' + ((at * at + len) % 26) as u8));
    let values: Vec<String> = (1..300).map(|n| text(n * n).collect()).collect();
    let commands = values.iter().map(|value| format!("set k {value}\nget k\n"));
    let answers = values.iter().map(|value| format!("OK\n{value}\n"));
    let (commands, answers): (String, String) = (commands.collect(), answers.collect());
    for stage in Stage::each(Verbs) {
        let redis = redis(&stage);
        let input = std::fs::File::open(stage.write("commands", &commands)).unwrap();
        let client = Process::spawn_with_input(&mut redis_client(&stage, "redis-cli"), input);
        assert!(client.wait().success().stdout == answers, "a value differs");
        stage.assert_carried();
        if stage.server.offloads() {
            assert_on_verbs(&redis);
        }
    }
}

fn connect_and_accept_send_no_command_to_the_kernel() {
    let stage = Stage::new(Verbs, Verbs);
    let _server = listener(&stage, &["serve"]);
    let mut client = crate::peer(&stage.client, &["say warm", "pause"]);
    client.args([
        &format!("connect {}", stage.address),
        "talk 100",
        "say done",
        "pause",
    ]);
    let mut client = Process::spawn(&mut client);
    client.wait_for_output("warm");
    let before = connectx::log();
    resume(&mut client);
    client.wait_for_output("done");
    assert_eq!(connectx::log(), before);
    stage.assert_carried();
}
