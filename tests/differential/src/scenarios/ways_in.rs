//! Every libc function that moves bytes, called by name and through `syscall()`.

use crate::probe::prelude::*;
use crate::probe::socket::Received;

pub const SCENARIOS: &[Scenario] = &[
    scenario!(every_way_to_write),
    scenario!(every_way_to_read),
    scenario!(several_messages_at_once),
    scenario!(a_read_fills_in_no_sender),
    scenario!(a_socket_has_no_position),
    scenario!(preadv2_and_pwritev2_flags),
    scenario!(sendfile_keeps_offsets),
    scenario!(sendfile_of_more_than_fits).per_family(),
    scenario!(splice_in_both_directions).uses_kernel(),
    scenario!(a_whole_life_through_syscall).per_family(),
];

fn batch(vectors: &[iovec]) -> mmsghdr {
    let mut batch = mmsghdr::zeroed();
    batch.msg_hdr = message(vectors);
    batch
}

fn every_way_to_write(net: Net) {
    let (ours, peer) = net.connection();
    ours.set(SOL_TCP, TCP_NODELAY, 1).must();
    let (fd, text) = (ours.fd, b"abcdef");
    let parts = [vector(&text[..2]), vector(&[]), vector(&text[2..])];
    let (header, mut batch) = (message(&parts), batch(&parts));
    let (from, parts) = (text.as_ptr(), parts.as_ptr());
    let (header, batch) = (&raw const header, &raw mut batch);
    // A connected socket ignores the destination.
    let ignored = Address::new(net.family.loopback(), 9);
    macro_rules! each {
        ($($write:expr),+ $(,)?) => {$(
            note(stringify!($write), ($write, peer.recv(6, MSG_WAITALL)));
        )+};
    }
    each!(
        call!(write(fd, from, 6)),
        call!(__write(fd, from, 6)),
        call!(__send(fd, from, 6, 0)),
        call!(writev(fd, parts, 3)),
        call!(send(fd, from, 6, 0)),
        call!(sendto(fd, from, 6, 0, NULL, 0)),
        call!(sendto(fd, from, 6, 0, ignored.pointer(), ignored.len)),
        call!(sendmsg(fd, header, 0)),
        call!(sendmmsg(fd, batch, 1, 0)),
        call!(pwritev2(fd, parts, 3, -1, 0)),
        call!(pwritev64v2(fd, parts, 3, -1, 0)),
        syscall!(SYS_write, fd, from, 6),
        syscall!(SYS_writev, fd, parts, 3),
        syscall!(SYS_sendto, fd, from, 6, 0, NULL, 0),
        syscall!(SYS_sendmsg, fd, header, 0),
        syscall!(SYS_sendmmsg, fd, batch, 1, 0),
        syscall!(SYS_pwritev2, fd, parts, 3, usize::MAX, usize::MAX, 0),
    );
}

fn every_way_to_read(net: Net) {
    let (ours, peer) = net.connection();
    let mut buffer = [0_u8; 8];
    let (fd, to) = (ours.fd, buffer.as_mut_ptr());
    let parts = [(0, 2), (2, 0), (2, 6)].map(|(at, iov_len)| iovec {
        iov_base: to.wrapping_add(at).cast(),
        iov_len,
    });
    let (mut header, mut batch) = (message(&parts), batch(&parts));
    let (parts, header, batch) = (parts.as_ptr(), &raw mut header, &raw mut batch);
    macro_rules! each {
        ($($read:expr),+ $(,)?) => {$(
            call!(memset(to, b'.', 8));
            peer.send(b"abcdef", 0).must();
            note(stringify!($read), ($read, buffer.escape_ascii().to_string()));
        )+};
    }
    each!(
        call!(read(fd, to, 8)),
        call!(__read(fd, to, 8)),
        call!(__read_chk(fd, to, 8, 8)),
        call!(readv(fd, parts, 3)),
        call!(recv(fd, to, 8, 0)),
        call!(__recv_chk(fd, to, 8, 8, 0)),
        call!(recvfrom(fd, to, 8, 0, NULL, NULL)),
        call!(__recvfrom_chk(fd, to, 8, 8, 0, NULL, NULL)),
        call!(recvmsg(fd, header, 0)),
        call!(recvmmsg(fd, batch, 1, 0, NULL)),
        call!(preadv2(fd, parts, 3, -1, 0)),
        call!(preadv64v2(fd, parts, 3, -1, 0)),
        syscall!(SYS_read, fd, to, 8),
        syscall!(SYS_readv, fd, parts, 3),
        syscall!(SYS_recvfrom, fd, to, 8, 0, NULL, NULL),
        syscall!(SYS_recvmsg, fd, header, 0),
        syscall!(SYS_recvmmsg, fd, batch, 1, 0, NULL),
        syscall!(SYS_preadv2, fd, parts, 3, usize::MAX, usize::MAX, 0),
    );
}

fn several_messages_at_once(net: Net) {
    let (ours, peer) = net.connection();
    let parts = [b"one".as_slice(), b"", b"three"].map(|text| [vector(text)]);
    let mut out = parts.each_ref().map(|part| batch(part));
    see!(call!(sendmmsg(ours.fd, out.as_mut_ptr(), 3, 0)));
    see!(out.map(|sent| sent.msg_len), peer.recv(8, MSG_WAITALL));
    see!(call!(sendmmsg(ours.fd, out.as_mut_ptr(), 0, 0)));

    let mut buffers = [[b'.'; 4]; 3];
    let parts = buffers.each_mut().map(|buffer| [vector_mut(buffer)]);
    let receive = |flags: c_int, timeout: *mut timespec| {
        let mut into = parts.each_ref().map(|part| batch(part));
        let outcome = call!(recvmmsg(ours.fd, into.as_mut_ptr(), 3, flags, timeout));
        (outcome, into.map(|received| received.msg_len))
    };
    let forever = std::ptr::null_mut();
    see!(receive(MSG_DONTWAIT, forever));
    for flags in [MSG_DONTWAIT, MSG_WAITFORONE] {
        peer.deliver(b"abcdef", &ours);
        see!(receive(flags, forever), buffers);
    }
    peer.deliver(b"abcdef", &ours);
    see!(receive(0, &mut millis(0)));
    peer.shutdown(SHUT_WR).must();
    see!(receive(0, forever));
}

fn a_read_fills_in_no_sender(net: Net) {
    let (ours, peer) = net.connection();
    peer.deliver(b"abcdef", &ours);
    let mut from = Address::room();
    let (name, len) = (&raw mut from.bytes, &raw mut from.len);
    see!(Received::by(2, |to| call!(recvfrom(
        ours.fd, to, 2, 0, name, len
    ))));
    see!(from.without_port());

    let (mut buffer, mut control) = ([0; 2], [0_u64; 8]);
    let parts = [vector_mut(&mut buffer)];
    let mut header = message(&parts);
    (header.msg_name, header.msg_namelen) = (name.cast(), 128);
    (header.msg_control, header.msg_controllen) = (control.as_mut_ptr().cast(), 64);
    header.msg_flags = -1;
    see!(call!(recvmsg(ours.fd, &raw mut header, 0)));
    see!(header.msg_namelen, header.msg_controllen, header.msg_flags);
}

fn a_socket_has_no_position(net: Net) {
    let (ours, peer) = net.connection();
    peer.deliver(b"abc", &ours);
    let (fd, mut buffer) = (ours.fd, [0; 3]);
    let parts = [vector_mut(&mut buffer)];
    let (to, parts) = (parts[0].iov_base, parts.as_ptr());
    see!(
        call!(pread(fd, to, 3, 0)),
        call!(pwrite(fd, to, 3, 0)),
        call!(preadv(fd, parts, 1, 0)),
        call!(pwritev(fd, parts, 1, 0)),
        call!(preadv2(fd, parts, 1, 0, 0)),
        call!(pwritev2(fd, parts, 1, 0, 0)),
        call!(preadv2(fd, parts, 1, -2, 0)),
        call!(lseek(fd, 0, SEEK_CUR)),
        call!(fsync(fd)),
        call!(isatty(fd)),
    );
    let mut status = stat::zeroed();
    see!(
        call!(fstat(fd, &raw mut status)),
        status.st_mode,
        ours.read(8)
    );
}

fn preadv2_and_pwritev2_flags(net: Net) {
    let (ours, peer) = net.connection();
    let mut buffer = [b'x'];
    let parts = [vector_mut(&mut buffer)];
    see!(call!(preadv2(ours.fd, parts.as_ptr(), 1, -1, RWF_NOWAIT)));
    peer.deliver(b"abcdefgh", &ours);
    for flags in [RWF_NOWAIT, RWF_HIPRI, RWF_DSYNC, RWF_APPEND, 1 << 30] {
        see!(call!(preadv2(ours.fd, parts.as_ptr(), 1, -1, flags)));
        see!(call!(pwritev2(ours.fd, parts.as_ptr(), 1, -1, flags)));
    }
    call!(shutdown(ours.fd, SHUT_WR)).must();
    // On Linux 6.1 a socket refuses `RWF_NOWAIT`, and one byte fewer has been sent.
    see!(peer.recv(9, MSG_WAITALL));
}

fn file_of(len: usize) -> Socket {
    let file = Socket::from(call!(memfd_create(c"file".as_ptr(), 0)));
    file.write(&pattern(0, len)).must();
    call!(lseek(file.fd, 0, SEEK_SET)).must();
    file
}

fn sendfile_keeps_offsets(net: Net) {
    let (ours, peer) = net.connection();
    let (file, mut offset) = (file_of(5000), 100_i64);
    let (out, from, at) = (ours.fd, file.fd, &raw mut offset);
    let position = || call!(lseek(from, 0, SEEK_CUR));
    see!(call!(sendfile(out, from, NULL, 100)), position());
    see!(call!(sendfile(out, from, at, 900)), offset, position());
    see!(call!(sendfile64(out, from, at, 1000)), offset);
    see!(syscall!(SYS_sendfile, out, from, at, 9000), offset);
    see!(call!(sendfile(out, from, at, 9000)), offset);
    see!(call!(sendfile(out, from, NULL, 0)), position());
    see!(peer.receives_pattern(0, 5000));
    let mut negative = -1_i64;
    see!(call!(sendfile(out, from, &raw mut negative, 1)));
    see!(call!(sendfile(out, -1, NULL, 1)));
    let (reader, writer) = Socket::pipe();
    writer.write(b"x").must();
    see!(call!(sendfile(out, writer.fd, NULL, 1)));
    see!(call!(sendfile(out, reader.fd, at, 1)));
}

fn sendfile_of_more_than_fits(net: Net) {
    const LEN: usize = 1_000_000;
    let (ours, peer) = net.connection();
    ours.set(SOL_SOCKET, SO_SNDBUF, 32_768).must();
    let file = file_of(LEN);
    let send_rest = || call!(sendfile(ours.fd, file.fd, NULL, LEN));
    ours.fcntl(F_SETFL, O_NONBLOCK).must();
    let sent: usize = std::iter::from_fn(|| send_rest().count()).sum();
    see!(
        sent < LEN,
        call!(lseek(file.fd, 0, SEEK_CUR)).count() == Some(sent)
    );
    ours.fcntl(F_SETFL, 0).must();
    let rest = while_blocked(send_rest, |_| see!(peer.receives_pattern(0, LEN)));
    see!(rest.count() == Some(LEN - sent));
}

fn splice_in_both_directions(net: Net) {
    let (ours, peer) = net.connection();
    let (reader, writer) = Socket::pipe();
    let (fd, mut offset) = (ours.fd, 0_i64);
    see!(call!(splice(
        reader.fd,
        NULL,
        fd,
        NULL,
        9,
        SPLICE_F_NONBLOCK
    )));
    writer.write(b"abcdef").must();
    see!(call!(splice(reader.fd, NULL, fd, NULL, 2, 0)));
    see!(syscall!(SYS_splice, reader.fd, NULL, fd, NULL, 9, 0));
    see!(peer.recv(6, MSG_WAITALL));
    peer.deliver(b"uvwxyz", &ours);
    see!(call!(splice(fd, &raw mut offset, writer.fd, NULL, 9, 0)));
    see!(call!(splice(fd, NULL, peer.fd, NULL, 9, 0)));
    see!(call!(splice(fd, NULL, writer.fd, NULL, 2, 0)));
    see!(call!(sendfile(writer.fd, fd, NULL, 2)));
    see!(
        call!(splice(fd, NULL, writer.fd, NULL, 9, 0)),
        reader.read(9)
    );
    peer.shutdown(SHUT_WR).must();
    see!(call!(splice(fd, NULL, writer.fd, NULL, 9, 0)));
}

fn a_whole_life_through_syscall(net: Net) {
    let open = || Socket::from(syscall!(SYS_socket, net.family.domain(), SOCK_STREAM, 0));
    let (ours, listener) = (open(), net.peer_listener());
    let (to, mut name) = (Address::from(listener.local()), Address::room());
    let (bytes, len) = (&raw mut name.bytes, &raw mut name.len);
    see!(syscall!(SYS_connect, ours.fd, to.pointer(), to.len));
    let peer = listener.accept_as_peer();
    ours.assert_offloaded();
    see!(
        syscall!(SYS_getsockname, ours.fd, bytes, len),
        name.without_port()
    );
    see!(
        syscall!(SYS_getpeername, ours.fd, bytes, len),
        name.without_port()
    );
    let mut value = 1;
    see!(syscall!(
        SYS_setsockopt,
        ours.fd,
        SOL_TCP,
        TCP_NODELAY,
        &raw const value,
        4
    ));
    peer.deliver(b"abc", &ours);
    see!(
        syscall!(SYS_ioctl, ours.fd, FIONREAD, &raw mut value),
        value
    );
    see!(
        syscall!(
            SYS_getsockopt,
            ours.fd,
            SOL_TCP,
            TCP_NODELAY,
            &raw mut value,
            len
        ),
        value
    );
    see!(
        syscall!(SYS_fcntl, ours.fd, F_SETFL, O_NONBLOCK),
        ours.read(9),
        ours.read(9)
    );
    see!(syscall!(SYS_shutdown, ours.fd, SHUT_WR), peer.read(9));
    see!(syscall!(SYS_close, ours.leak()));

    let (listener, any) = (open(), Address::new(net.family.any(), 0));
    see!(syscall!(SYS_bind, listener.fd, any.pointer(), any.len));
    see!(syscall!(SYS_listen, listener.fd, 4));
    let peers = [net.dial(&listener), net.dial(&listener)];
    let accepted = [
        syscall!(SYS_accept, listener.fd, NULL, NULL),
        syscall!(SYS_accept4, listener.fd, NULL, NULL, SOCK_NONBLOCK),
    ];
    for ours in accepted.map(Socket::from) {
        ours.assert_offloaded();
        see!(ours.fcntl(F_GETFL, 0), syscall!(SYS_close, ours.leak()));
    }
    see!(peers.map(|peer| peer.read(9)));
}
