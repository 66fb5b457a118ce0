//! The ways in which a listener comes and goes. All go through libc, where the library sees them.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, FromRawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use socket2::{Domain, SockRef, Socket, Type};

pub fn open(address: &str, reuse_port: bool) -> io::Result<TcpListener> {
    let listener = bind(address, reuse_port)?;
    listen(&listener)?;
    Ok(listener)
}

pub fn listen(listener: &TcpListener) -> io::Result<()> {
    SockRef::from(listener).listen(1024)
}

pub fn bind(address: &str, reuse_port: bool) -> io::Result<TcpListener> {
    let address: SocketAddr = address.parse().map_err(io::Error::other)?;
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(reuse_port)?;
    socket.bind(&address.into())?;
    Ok(socket.into())
}

/// The listener on standard input, where inetd puts it.
pub fn inherited() -> io::Result<TcpListener> {
    Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
}

/// Sends the listener to the Unix socket at `path`.
pub fn pass(listener: &TcpListener, path: &str) -> io::Result<()> {
    let channel = UnixStream::connect(path)?;
    let descriptors = [listener.as_raw_fd()];
    let rights = [ControlMessage::ScmRights(&descriptors)];
    let (data, flags) = ([IoSlice::new(b".")], MsgFlags::empty());
    sendmsg::<()>(channel.as_raw_fd(), &data, &rights, flags, None)?;
    Ok(())
}

/// Takes the listener that is [passed](pass) to `path`.
pub fn receive(path: &str) -> io::Result<TcpListener> {
    let channel = UnixListener::bind(path)?;
    println!("waiting");
    let (channel, _) = channel.accept()?;
    let (mut byte, mut space) = ([0], nix::cmsg_space!(i32));
    let (data, flags) = (
        &mut [IoSliceMut::new(&mut byte)],
        MsgFlags::MSG_CMSG_CLOEXEC,
    );
    let message = recvmsg::<()>(channel.as_raw_fd(), data, Some(&mut space), flags)?;
    match message.cmsgs()?.next() {
        Some(ControlMessageOwned::ScmRights(fds)) => {
            // SAFETY: the kernel has just given us the descriptor.
            Ok(unsafe { TcpListener::from_raw_fd(fds[0]) })
        }
        _ => Err(io::Error::other("no descriptor came")),
    }
}

/// Sets one option of each form, for accepted sockets to inherit.
pub fn set_options(listener: &TcpListener) -> io::Result<()> {
    let socket = SockRef::from(listener);
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&socket2::TcpKeepalive::new().with_time(Duration::from_secs(77)))?;
    socket.set_send_buffer_size(30_000)?;
    socket.set_write_timeout(Some(Duration::from_secs(5)))
}

pub fn say_options(stream: &TcpStream) -> io::Result<()> {
    let socket = SockRef::from(stream);
    println!(
        "no delay {}, keepalive {:?}, send buffer {}, timeout {:?}",
        socket.tcp_nodelay()?,
        socket.tcp_keepalive_time()?,
        socket.send_buffer_size()?,
        socket.write_timeout()?.unwrap_or_default(),
    );
    Ok(())
}
