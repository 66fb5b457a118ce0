//! Programs that fork, exec or drop root with connections open.

use std::io::{BufRead, BufReader, Write};
use std::net::{Shutdown, TcpStream};
use std::process::Command;

use warmwire_e2e::servers::redis;
use warmwire_e2e::traffic::{self, assert_pattern, pattern};
use warmwire_e2e::{NOBODY, PORT, Stage, can_change_user};
use warmwire_harness::{Backend, Process, on_each_backend, run};

use crate::listeners::await_workers;
use crate::{listener, program_source};

on_each_backend!(
    redis_keeps_its_clients_offloaded_through_bgsave,
    sshd_serves_ssh_and_scp,
    socat_forks_and_execs_cat,
    bash_talks_through_dev_tcp,
    preforked_python_workers_share_the_connections,
);

/// Sends a line and reads one.
pub fn ask(mut stream: &TcpStream, question: &str) -> String {
    stream.write_all(question.as_bytes()).unwrap();
    let mut answer = String::new();
    BufReader::new(stream).read_line(&mut answer).unwrap();
    answer.trim_end().to_owned()
}

fn redis_keeps_its_clients_offloaded_through_bgsave(backend: Backend) {
    let stage = Stage::server_on(backend);
    let mut redis = redis(&stage);
    let clients: Vec<_> = (0..4).map(|_| stage.connect()).collect();
    let mut count = 0;
    let mut work = || {
        for client in clients.iter().cycle().take(100) {
            count += 1;
            assert_eq!(ask(client, "INCR n\r\n"), format!(":{count}"));
        }
    };
    // The child takes a third of a second over its one key.
    let slow = "CONFIG SET rdb-key-save-delay 300000\r\n";
    assert_eq!(ask(&clients[0], slow), "+OK");
    for saves in 1..=2 {
        work();
        assert_eq!(ask(&clients[0], "BGSAVE\r\n"), "+Background saving started");
        redis.wait_until("it has saved", |redis| {
            work();
            redis.stdout().matches("terminated with success").count() == saves
        });
    }
    work();
    assert!(stage.read("dump.rdb").starts_with(b"REDIS"));
    stage.assert_carried();
}

fn sshd_serves_ssh_and_scp(backend: Backend) {
    const LEN: usize = 3_000_000;
    if !can_change_user() {
        return;
    }
    let stage = Stage::new(backend, backend);
    let (home, key) = (stage.path(""), stage.path("key"));
    run(Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f", &key])).success();
    let configuration = format!(
        "ListenAddress {}\nHostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no
         PidFile none\nPasswordAuthentication no\nSubsystem sftp internal-sftp\n",
        stage.address
    );
    let configuration = stage.write("sshd_config", configuration);
    // sshd gets accounts and a /run of its own, which only it can see.
    let accounts = format!("root:*:0:0::{home}:/bin/sh\nsshd:*:{NOBODY}:{NOBODY}::/:/bin/false\n");
    let accounts = stage.write("passwd", accounts);
    let shadow = stage.write("shadow", "root:*:::::::\n");
    let private = format!(
        "mount -t tmpfs -o mode=755 run /run; mkdir /run/sshd; mount --bind '{accounts}' /etc/passwd
         mount --bind '{shadow}' /etc/shadow; exec \"$@\""
    );
    let wrapper = ["unshare", "--mount", "sh", "-ec", &private, "sh"];
    let mut sshd = stage.wrapped(&stage.server, &wrapper, "/usr/sbin/sshd");
    let _sshd = stage.serve_offloaded(sshd.args(["-D", "-e", "-f", &configuration]));

    let options = format!(
        "Port {PORT}\nUser root\nIdentityFile {key}\nIdentityAgent none\nBatchMode yes
         StrictHostKeyChecking no\nUserKnownHostsFile /dev/null\n"
    );
    let options = stage.write("ssh_config", options);
    let mut ssh = stage.client.program("ssh");
    let output = run(ssh.args(["-F", &options, &stage.ip(), "echo $((6 * 7))"])).success();
    assert_eq!(output.stdout, "42\n");

    let file = stage.write("file", pattern(LEN));
    let copy = format!("{}:{}", stage.ip(), stage.path("copy"));
    run(stage
        .client
        .program("scp")
        // Only its child ssh connects, and only one process can own an interface's XDP queues.
        .env("WARMWIRE_PREWARM", "off")
        .args(["-F", &options, &file, &copy]))
    .success();
    assert_pattern(&stage.read("copy"), LEN);
    stage.client.assert_began_offloaded();
    stage.server.assert_began_offloaded();
}

fn socat_forks_and_execs_cat(backend: Backend) {
    // With `nofork`, cat gets the connection itself.
    for address in ["EXEC:cat", "EXEC:cat,nofork"] {
        let stage = Stage::server_on(backend);
        let mut socat = stage.server.program("socat");
        socat.args([&format!("TCP-LISTEN:{PORT},fork,nodelay"), address]);
        let _socat = stage.serve_offloaded(&mut socat);
        let streams: Vec<_> = (0..4).map(|_| stage.connect()).collect();
        for stream in streams {
            traffic::talk(&stream, 20).unwrap();
            traffic::stream_through(&stream, 100_000).unwrap();
            stream.shutdown(Shutdown::Write).unwrap();
            assert_eq!(traffic::read_all(&stream).unwrap(), b"");
        }
        stage.server.assert_began_offloaded();
    }
}

fn bash_talks_through_dev_tcp(backend: Backend) {
    let stage = Stage::client_on(backend);
    let _server = listener(&stage, &["serve"]);
    let script = format!(
        r#"exec 3<>/dev/tcp/{0}/{PORT} 4<>/dev/tcp/{0}/{PORT}
           echo builtin >&3; read -r -u 3 line; echo "$line"
           /bin/echo program >&4; head -n 1 <&4
           (echo subshell >&3); echo "$(head -n 1 <&3)""#,
        stage.ip()
    );
    let output = run(stage.client.program("bash").args(["-ec", &script])).success();
    assert_eq!(output.stdout, "builtin\nprogram\nsubshell\n");
    assert_eq!(output.stderr, "");
    stage.client.assert_began_offloaded();
}

fn preforked_python_workers_share_the_connections(backend: Backend) {
    const WORKERS: usize = 3;
    if !can_change_user() {
        return;
    }
    let stage = Stage::server_on(backend);
    let mut python = stage.server.program("python3");
    python.arg(program_source("prefork.py"));
    python.args([PORT.to_string(), WORKERS.to_string(), NOBODY.to_string()]);
    let mut python = Process::spawn(&mut python);
    python.wait_for_output(&"ready\n".repeat(WORKERS));

    let workers = await_workers(&stage, &mut python, WORKERS, "who\n");
    let before = stage.server.tcp_counters();
    for _ in 0..50 {
        let stream = stage.connect();
        (0..10).for_each(|_| assert!(workers.contains(&ask(&stream, "who\n"))));
    }
    backend.assert_carried(stage.server.tcp_counters() - before);
}
