//! `WARMWIRE_REQUIRE`: what `all` refuses, and whom the requirement binds.

use warmwire_harness::{Backend, is_real_root, library, run, skip};

use crate::scene::Scene;
use crate::script::Script;

/// Prints what each call in `calls` gives.
const TRY: &str = "
def listen(s, ip, port):
    s.bind((ip, port))
    try: s.listen()
    except OSError as error:
        assert not s.getsockopt(SOL_SOCKET, SO_ACCEPTCONN)
        return error.errno
    return 0
def show(name, result): print(name, errno.errorcode.get(result, result))
";

#[test]
fn all_refuses_what_would_stay_on_the_kernel_but_not_the_exceptions() {
    let scene = Scene::new(Backend::Packet);
    let rules = "use os tcp_client *:7002\nuse os tcp_server *:7003";
    std::fs::write(scene.path("rules"), rules).unwrap();
    let mut launcher = scene.env();
    launcher.env("WARMWIRE_RULES", scene.path("rules"));
    launcher.env("WARMWIRE_REQUIRE", "All");
    let steps = "
kept = [socket() for _ in range(3)]
for s in kept[0], kept[2]: s.setsockopt(SOL_SOCKET, SO_REUSEPORT, 1)
show('offloaded', socket().connect_ex(FAR) or listen(kept[0], '', 7001))
s = unusual(socket())
show('option', s.connect_ex(FAR)); show('again', s.dup().connect_ex(FAR))
show('listener', listen(unusual(socket()), '', 7004))
show('rule', socket().connect_ex(OTHER) or listen(socket(), '', 7003))
show('loopback', listen(unusual(kept[1]), '127.0.0.1', 7005) or unusual(socket()).connect_ex(('127.0.0.1', 7005)))
show('own address', unusual(socket()).connect_ex(('198.51.100.1', 7001)))
show('udp', socket(AF_INET, SOCK_DGRAM).connect_ex(FAR))
show('overlap', listen(kept[2], '198.51.100.1', 7001))
show('backlog', kept[0].listen(5) or 0)
sandbox()
show('sandbox', socket().connect_ex(FAR)); show('sandbox', listen(socket(), '', 7006))
done()";
    let script = Script::start(&scene, &mut launcher, &format!("{TRY}{steps}"));
    assert_eq!(
        script.process.stdout(),
        "offloaded 0\noption EPERM\nagain EPERM\nlistener EPERM\nrule 0\nloopback 0\nown address 0\n\
         udp 0\noverlap EPERM\nbacklog 0\nsandbox EPERM\nsandbox EPERM\ndone\n"
    );
    // One for the rule, and two within the host.
    assert_eq!(scene.net.client.tcp_counters().active_opens, 3);
    let log = script.process.stderr();
    let refusals: Vec<_> = log.lines().filter(|it| it.contains("is all")).collect();
    assert_eq!(refusals.len(), 6, "{log}");
    assert!(refusals[0].contains("198.51.100.2:7000") && refusals[0].ends_with("(IP_OPTIONS)"));
    let refused = "3 refused socket_option IP_OPTIONS".to_owned();
    assert!(script.totals().contains(&refused), "{:?}", script.totals());
}

#[test]
fn a_helper_of_a_server_that_dropped_root_runs_but_a_launched_program_does_not() {
    if !is_real_root() {
        return skip("changing user needs real root");
    }
    let scene = Scene::new(Backend::Packet);
    let shared = scene.path("libwarmwire.so");
    std::fs::copy(library("libwarmwire.so"), &shared).unwrap();
    run(std::process::Command::new("chmod")
        .arg("755")
        .arg(scene.path("")))
    .success();
    let steps = "
helper = ['sh', '-c', '/usr/bin/python3 -c \"import socket; socket.create_connection(%r)\"; exit $?' % (FAR,)]
def start(who, **how): print(who, subprocess.run(helper, cwd='/', **how).returncode, flush=True)
start('launcher', user=65534)
if os.fork() == 0:
    os.setuid(65534); start('worker'); os._exit(0)
os.wait()
os.setuid(65534); start('server')
done()";
    for level in ["1", "all"] {
        let mut launcher = scene.env();
        launcher.arg(format!("LD_PRELOAD={}", shared.display()));
        let script = Script::start(&scene, launcher.env("WARMWIRE_REQUIRE", level), steps);
        let (output, log) = (script.process.stdout(), script.process.stderr());
        assert_eq!(output, "launcher 1\nworker 0\nserver 0\ndone\n", "{log}");
        assert_eq!(log.matches("staying on the kernel").count(), 2, "{log}");
    }
}
