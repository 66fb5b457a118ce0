//! A segment, seen from both sides. The process that is observed is the test itself.

use std::os::unix::fs::{FileExt, PermissionsExt};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use warmwire_harness::{PATIENCE, wait_until};
use warmwire_host::stats::{
    CaptureReader, Carrier, Direction, ObserveError, Observer, Publisher, Report, UdpReport,
    UdpSocket, descriptors,
};

/// A process has one segment.
fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn observe() -> Result<Observer, ObserveError> {
    Observer::open(std::process::id(), &descriptors(std::process::id())?)
}

fn segment() -> std::fs::File {
    let all = descriptors(std::process::id()).unwrap();
    let (fd, _) = all
        .iter()
        .find(|(_, target)| target.contains("warmwire-stats"))
        .unwrap();
    std::fs::File::options()
        .write(true)
        .open(format!("/proc/self/fd/{fd}"))
        .unwrap()
}

fn saying(text: &str) -> Report {
    Report {
        warnings: vec![text.into()],
        ..Report::default()
    }
}

/// Runs `ask` while the publisher answers one ring.
fn answered<T>(publisher: &mut Publisher, ask: impl FnOnce() -> T) -> T {
    thread::scope(|scope| {
        scope.spawn(|| {
            wait_until("the doorbell rings", || publisher.was_rung());
            publisher.publish(|| saying("fresh")).unwrap();
        });
        ask()
    })
}

#[test]
fn a_report_is_never_older_than_the_ring() {
    let _turn = take_turn();
    assert!(matches!(observe(), Err(ObserveError::NoSegment)));
    let mut publisher = Publisher::new().unwrap();
    publisher.publish(|| saying("stale")).unwrap();
    assert_eq!(
        segment().metadata().unwrap().permissions().mode() & 0o777,
        0o600
    );
    let observer = observe().unwrap();
    assert_eq!(
        answered(&mut publisher, || observer.report(PATIENCE)).unwrap(),
        saying("fresh")
    );
    assert!(matches!(
        observer.report(Duration::from_millis(5)),
        Err(ObserveError::Silent)
    ));
    drop(publisher);
    assert!(observer.has_ended());
}

#[test]
fn udp_comes_with_the_report_and_is_empty_from_an_older_library() {
    let _turn = take_turn();
    let mut udp = UdpReport::default();
    udp.sockets.push(UdpSocket::new(7, Carrier::Lanes));
    let mut publisher = Publisher::new().unwrap();
    publisher
        .publish_with_udp(|| (saying("both"), udp.clone()))
        .unwrap();
    let write = |word: u64| segment().write_all_at(&[0; 8], 8 * word).unwrap();
    // Without a doorbell, the report is the last.
    write(2);
    let read = || observe().unwrap().report_with_udp(PATIENCE).unwrap();
    assert_eq!(read(), (saying("both"), udp));
    write(5);
    assert_eq!(read(), (saying("both"), UdpReport::default()));
}

#[test]
fn a_damaged_or_foreign_segment_is_named_as_such() {
    let _turn = take_turn();
    for (word, value, expected) in [
        (0, 7, "not warmwire's"),
        (1, 99, "format 99"),
        (2, 1, "doorbell"),
        (3, 0, "decoded"),
        (4, u64::MAX, "impossible length"),
        (4, 1 << 20, "cut short"),
        (5, u64::MAX, "impossible length"),
    ] {
        let publisher = Publisher::new().unwrap();
        let write = |word: u64, value: u64| {
            segment()
                .write_all_at(&value.to_le_bytes(), 8 * word)
                .unwrap()
        };
        write(word, value);
        let error = observe().and_then(|observer| {
            thread::scope(|scope| {
                scope.spawn(|| {
                    wait_until("the doorbell rings", || publisher.was_rung());
                    write(3, 2);
                });
                observer.report(PATIENCE)
            })
        });
        let message = error.unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

fn capture(publisher: &mut Publisher, snap_length: u32) -> (Observer, CaptureReader) {
    let observer = observe().unwrap();
    let reader = answered(publisher, || observer.capture(snap_length, PATIENCE)).unwrap();
    (observer, reader)
}

#[test]
fn frames_pass_whole_around_the_queue_and_a_full_queue_counts_its_drops() {
    let _turn = take_turn();
    let mut publisher = Publisher::new().unwrap();
    let (_observer, mut reader) = capture(&mut publisher, 60_000);
    let mut writer = publisher.capture_writer().unwrap();
    let mut noise = vec![0; 65_535];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    for len in (0..noise.len()).step_by(97) {
        writer.record("eth0", Direction::Out, &noise[..len]);
        let frame = reader.take().unwrap().unwrap();
        assert_eq!(
            (frame.len, frame.direction, &*frame.interface),
            (len, Direction::Out, "eth0")
        );
        assert!(frame.bytes == noise[..len.min(60_000)]);
    }
    (0..200).for_each(|_| writer.record("eth0", Direction::In, &noise));
    let queued = std::iter::from_fn(|| reader.take().unwrap()).count() as u64;
    assert!(reader.dropped() > 0 && queued + reader.dropped() == 200);
}

#[test]
fn a_capture_is_alone_and_ends_with_its_command() {
    let _turn = take_turn();
    let mut publisher = Publisher::new().unwrap();
    assert!(!publisher.is_captured());
    let running = capture(&mut publisher, 100);
    assert!(publisher.is_captured());
    assert!(matches!(
        observe().unwrap().capture(100, Duration::ZERO),
        Err(ObserveError::Busy)
    ));
    drop(running);
    assert!(!publisher.is_captured());
}
