//! The running totals of `warmwire stat`, against the kernel's counters.

use std::net::TcpStream;

use serde_json::Value;
use warmwire_harness::{Backend, CLIENT_V4, library, run};

use crate::scene::{Scene, stat, warmwire};
use crate::script::Script;

#[test]
fn closed_connections_stay_counted_by_reason_in_every_format() {
    let scene = Scene::new(Backend::Packet);
    std::fs::write(scene.path("rules"), "\nuse os tcp_client *:7002").unwrap();
    let script = Script::start(
        &scene,
        scene.env().env("WARMWIRE_RULES", scene.path("rules")),
        "
for _ in range(5): create_connection(FAR).close()
for _ in range(4): create_connection(OTHER).close()
for _ in range(3):
    s = unusual(socket()); s.setblocking(False)
    while s.connect_ex(FAR) != errno.EISCONN: pass
for _ in range(2):
    s = unusual(create_connection(FAR)); s.connect_ex(FAR)
server = create_server(('', 7001))
create_connection(('127.0.0.1', 7001)); server.accept()
socket(AF_INET, SOCK_DGRAM).connect(FAR)
server = socket(AF_UNIX); server.bind(''); server.listen()
s = socket(AF_UNIX); s.connect(server.getsockname()); server.accept()
done()",
    );
    assert_eq!(
        script.totals(),
        [
            "7 offloaded",
            "2 left_to_kernel local",
            "4 left_to_kernel rule line 2",
            "3 left_to_kernel socket_option IP_OPTIONS",
            "2 handed_off socket_option IP_OPTIONS",
        ]
    );
    let kernel = scene.net.client.tcp_counters();
    assert_eq!(kernel.active_opens + kernel.passive_opens, 9);
    let text = script.stat("--summary");
    let sums = "7 offloaded, 9 left to kernel, 2 handed off, 0 taken over\n";
    assert!(
        text.contains(sums) && text.contains("(IP_OPTIONS)"),
        "{text}"
    );
    let metrics = script.stat("--prometheus");
    for end in [
        r#"process="python3",outcome="left_to_kernel"} 9"#,
        r#"outcome="taken_over"} 0"#,
        r#"outcome="left_to_kernel",reason="rule",name="line 2"} 4"#,
    ] {
        let found = metrics.lines().filter(|line| line.ends_with(end));
        assert_eq!(found.count(), 1, "{end} in\n{metrics}");
    }
}

#[test]
fn a_client_of_a_listener_on_the_kernel_has_the_listeners_reason() {
    let scene = Scene::new(Backend::Packet);
    let mut script = Script::start(
        &scene,
        &mut scene.env(),
        "
server = unusual(socket()); server.bind(('', 7001)); server.listen()
print('done', flush=True)
client = server.accept()
print('accepted', flush=True); sys.stdin.read()",
    );
    let _client = (scene.net.server).enter(|| TcpStream::connect((CLIENT_V4, 7001)).unwrap());
    script.process.wait_for_output("accepted");
    let counted = "1 left_to_kernel socket_option IP_OPTIONS";
    assert_eq!(script.totals(), ["0 offloaded", counted]);
    let sockets = &stat(&script.process)["sockets"];
    assert_eq!(sockets[1]["state"], "ESTAB");
    assert_eq!(sockets[1]["reason"], sockets[0]["reason"]);
}

#[test]
fn the_connections_of_killed_children_stay_counted_and_count_once() {
    let scene = Scene::new(Backend::Packet);
    let script = Script::start(
        &scene,
        &mut scene.env(),
        "
for last in [False, False, True]:
    if os.fork() == 0:
        create_connection(FAR).close(); unusual(socket()).connect(FAR)
        if last: print(os.getpid()); done()
        os.kill(os.getpid(), signal.SIGKILL)
    os.wait()",
    );
    let counted = "3 left_to_kernel socket_option IP_OPTIONS";
    assert_eq!(script.totals(), ["3 offloaded", counted]);
    let (parent, output) = (script.process.id().to_string(), script.process.stdout());
    let child = output.lines().next().unwrap();
    let metrics = run(&mut warmwire(&["stat", "--prometheus", &parent, child])).success();
    assert_eq!(metrics.stdout.matches("outcome=\"offloaded\"").count(), 1);
}

const TWO_AND_A_LOCAL_ONE: &str = "
for _ in range(2): create_connection(FAR).close()
socket(AF_INET, SOCK_DGRAM).connect(FAR)
server = create_server(('', 7001))
create_connection(('198.51.100.1', 7001)); server.accept()
";

#[test]
fn a_process_without_an_engine_counts_and_its_fork_says_why() {
    let scene = Scene::new(Backend::Packet);
    let mut launcher = scene.net.client.command("setpriv");
    launcher.args(["--bounding-set", "-all"]);
    launcher.arg(library("warmwire")).args(["run", "--"]);
    let steps = format!(
        "
if os.fork(): os.wait(); exit(){TWO_AND_A_LOCAL_ONE}print(os.getpid()); done()"
    );
    let script = Script::start(&scene, &mut launcher, &steps);
    let (near, far) = ("2 left_to_kernel local", "2 left_to_kernel no_offload");
    assert_eq!(script.totals(), ["0 offloaded", near, far]);
    let output = script.process.stdout();
    let child = run(&mut warmwire(&["stat", output.lines().next().unwrap()])).success();
    assert!(child.stdout.contains("CAP_NET_RAW"), "{child:?}");
}

#[test]
fn a_process_whose_offload_has_ended_goes_on_counting() {
    let scene = Scene::new(Backend::Packet);
    let steps = format!("s = create_connection(FAR); sandbox(){TWO_AND_A_LOCAL_ONE}done()");
    let script = Script::start(&scene, &mut scene.env(), &steps);
    assert_eq!(
        script.totals(),
        [
            "1 offloaded",
            "4 left_to_kernel sandbox",
            "1 handed_off sandbox"
        ]
    );
}

#[test]
fn a_master_that_has_become_a_daemon_shows_the_totals_and_no_warning() {
    let scene = Scene::new(Backend::Packet);
    let script = Script::start(
        &scene,
        &mut scene.env(),
        "
create_connection(FAR).close()
server = create_server(('', 7001))
if os.fork(): os.wait(); exit()
print(os.getpid()); done()",
    );
    let output = script.process.stdout();
    let master = output.lines().next().unwrap();
    let report = run(&mut warmwire(&["stat", "--json", master])).success();
    let report: Value = serde_json::from_str(&report.stdout).unwrap();
    assert_eq!(report["processes"][0]["warnings"], Value::Array(Vec::new()));
    assert_eq!(report["families"][0]["connections"]["offloaded"], 1);
}

#[test]
fn a_connection_that_a_child_takes_over_is_counted_both_ways() {
    let scene = Scene::new(Backend::Packet);
    let script = Script::start(
        &scene,
        &mut scene.env(),
        "
s = create_connection(FAR)
if os.fork() == 0:
    while not ctypes.CDLL(None).warmwire_v1_is_offloaded(s.fileno()):
        s.send(b'x'); time.sleep(0.0005)
    done()
s.close(); os.wait()",
    );
    let expected = ["1 offloaded", "1 handed_off fork", "1 taken_over fork"];
    assert_eq!(script.totals(), expected);
}
