//! UDP in `warmwire stat` and `warmwire capture`.

use std::io::Write;

use serde_json::json;
use warmwire_harness::{Backend, CLIENT_V4, Process, SERVER_V4, run, wait_until};

use crate::scene::{Scene, stat, warmwire};
use crate::script::Script;

/// A member of two groups with the smallest buffer, which echoes one datagram for each line of input.
const FEED: &str = "
feed = socket(AF_INET, SOCK_DGRAM)
feed.setsockopt(SOL_SOCKET, SO_RCVBUF, 1)
feed.bind(('', 7000))
ANY, ONE, HERE, SOURCE = map(inet_aton, ['233.252.0.1', '233.252.0.2', '198.51.100.1', FAR[0]])
feed.setsockopt(IPPROTO_IP, IP_ADD_MEMBERSHIP, ANY + HERE)
feed.setsockopt(IPPROTO_IP, 39, ONE + HERE + SOURCE)  # IP_ADD_SOURCE_MEMBERSHIP
print('done', flush=True)
for line in sys.stdin:
    feed.sendto(*feed.recvfrom(99))
";

struct Feed {
    script: Script,
    peer: std::net::UdpSocket,
    scene: Scene,
}

impl Feed {
    fn start(backend: Backend) -> Self {
        let scene = Scene::new(backend);
        let script = Script::start(&scene, &mut scene.env(), FEED);
        let bind = || std::net::UdpSocket::bind((SERVER_V4, 7100));
        let peer = scene.net.server.enter(bind).unwrap();
        peer.connect((CLIENT_V4, 7000)).unwrap();
        Self {
            script,
            peer,
            scene,
        }
    }

    fn echo(&mut self, text: &str) {
        self.peer.send(text.as_bytes()).unwrap();
        writeln!(self.script.process.stdin()).unwrap();
        assert_eq!(self.peer.recv(&mut [0; 99]).unwrap(), text.len());
    }

    /// Sends more than the buffer holds, and gives how many are dropped.
    fn overflow(&self) -> u64 {
        let drops = || {
            stat(&self.script.process)["udp_sockets"][0]["drops"]
                .as_u64()
                .unwrap()
        };
        let send = || self.peer.send(&[0; 1000]).unwrap();
        wait_until("the buffer is full", || send() > 0 && drops() > 0);
        drops()
    }
}

#[test]
fn a_socket_is_shown_with_its_traffic_groups_and_drops() {
    if !Backend::Packet.carries_udp() {
        return;
    }
    let mut feed = Feed::start(Backend::Packet);
    feed.echo("tick");
    let drops = feed.overflow();
    let report = stat(&feed.script.process);
    let [socket] = &report["udp_sockets"].as_array().unwrap()[..] else {
        panic!("the library's own sockets are listed: {report:#}");
    };
    let by_ring = json!({ "ring": 1, "kernel": 0 });
    assert!(
        socket["offloaded"] == true && socket["local"] == "0.0.0.0:7000",
        "{socket:#}"
    );
    assert!(
        socket["received"] == by_ring && socket["sent"] == by_ring,
        "{socket:#}"
    );
    assert!(socket["receive_queue"].as_u64() >= Some(1000), "{socket:#}");
    let group = |group, filter, sources: &[&str]| {
        json!({
            "group": group, "interface": "eth0", "filter": filter, "sources": sources,
            "offloaded": true, "reason": null, "lane": 0,
        })
    };
    let groups = [
        group("233.252.0.1", "exclude", &[]),
        group("233.252.0.2", "include", &["198.51.100.2"]),
    ];
    assert_eq!(socket["groups"], json!(groups));
    assert_eq!(report["lanes"][0]["udp"]["buffer_full"], drops);
    assert_eq!(report["sockets"], json!([]));

    let text = feed.script.stat("--");
    for part in [
        "1 of 1 UDP sockets and 2 of 2 groups offloaded",
        "233.252.0.2  eth0       198.51.100.2",
        "BUFFER-FULL",
    ] {
        assert!(text.contains(part), "no {part:?} in\n{text}");
    }
    let metrics = feed.script.stat("--prometheus");
    for (name, value) in [
        ("sockets", 1),
        ("groups", 2),
        ("socket_drops", drops),
        ("buffer_full_total", drops),
        ("sent_total", 1),
    ] {
        let (start, end) = (format!("warmwire_udp_{name}{{"), format!("}} {value}"));
        let is_it = |line: &str| line.starts_with(&start) && line.ends_with(&end);
        assert!(
            metrics.lines().any(is_it),
            "no {name} of {value} in\n{metrics}"
        );
    }
}

#[test]
fn a_socket_of_a_plain_process_is_shown_with_the_kernels_drops() {
    let feed = Feed::start(Backend::Kernel);
    assert_eq!(
        feed.overflow(),
        feed.scene.net.client.udp_counters().in_errors
    );
    let socket = &stat(&feed.script.process)["udp_sockets"][0];
    assert!(
        socket["local"] == "0.0.0.0:7000" && socket["received"].is_null(),
        "{socket:#}"
    );
    assert!(
        socket["reason"].as_str().unwrap().contains("not loaded"),
        "{socket:#}"
    );
}

#[test]
fn a_capture_has_the_datagrams_and_says_how_many_were_dropped() {
    if !Backend::Packet.carries_udp() {
        return;
    }
    let mut feed = Feed::start(Backend::Packet);
    let (file, pid) = (
        feed.scene.path("trace.pcapng"),
        feed.script.process.id().to_string(),
    );
    // The first answer may wait for the peer's MAC address, in the kernel.
    feed.echo("before");
    let mut capture = Process::spawn(warmwire(&["capture", &pid, "-w"]).arg(&file));
    capture.wait_for_output("capturing");
    feed.echo("tick");
    let drops = feed.overflow();
    capture.wait_until("it has written the frames", |_| {
        file.metadata().unwrap().len() > 1000
    });
    capture.signal(libc::SIGINT);
    let said = capture.wait().success().stderr;
    assert!(
        said.contains(&format!("dropped datagrams: {drops} for a full buffer\n")),
        "{said}"
    );
    let mut tcpdump = feed.scene.net.client.command("sh");
    let text = run(tcpdump
        .args(["-c", "tcpdump -Z root -qnr - < \"$0\""])
        .arg(&file))
    .success()
    .stdout;
    for part in [
        "198.51.100.2.7100 > 198.51.100.1.7000: UDP, length 4",
        "198.51.100.1.7000 > 198.51.100.2.7100: UDP, length 4",
    ] {
        assert!(text.contains(part), "no {part:?} in\n{text}");
    }
}
