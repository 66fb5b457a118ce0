//! What a TCP socket has in every state: its placeholder, its options and its epoll watches.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::sync::LazyLock;

use super::deferred_options::DeferredOptions;
use super::options::SocketOptions;
use super::source_port::SourcePort;
use crate::descriptors::{File, Holders, Reuse};
use crate::readiness::Watches;
use crate::sys::kernel;
use crate::sys::sync::Arc;

pub struct Attributes {
    pub file: Arc<File>,
    /// The placeholder is `AF_INET6`. Its connection may still be IPv4.
    pub v6: bool,
    /// The placeholder lacks the options that the socket inherited from its listener.
    pub has_pending_options: bool,
    /// Its last `connect` followed a `bind` to an address and to no port. The placeholder does not know.
    pub has_bound_address: bool,
    pub deferred_options: DeferredOptions,
    /// The placeholder may have `TCP_NODELAY`, which must be undone before it is used again.
    pub has_set_no_delay: bool,
    pub watches: Watches,
    /// `None` until an option is set.
    pub options: Option<Arc<SocketOptions>>,
    pub reuse: Reuse,
    /// `None` unless another process has had a copy.
    pub holders: Option<Box<Holders>>,
    /// How many times the connection has been taken over.
    pub take_overs: u8,
    /// The port that the program gave the placeholder, unless the socket listens.
    pub source_port: Option<Box<SourcePort>>,
}

impl Attributes {
    pub fn new(file: Arc<File>, v6: bool, reuse: Reuse) -> Self {
        Self {
            file,
            v6,
            has_pending_options: false,
            has_bound_address: false,
            deferred_options: DeferredOptions::default(),
            has_set_no_delay: false,
            watches: Watches::default(),
            options: None,
            reuse,
            holders: None,
            take_overs: 0,
            source_port: None,
        }
    }

    #[inline]
    pub fn options(&self) -> &SocketOptions {
        static DEFAULTS: LazyLock<SocketOptions> = LazyLock::new(SocketOptions::default);
        self.options.as_deref().unwrap_or_else(|| &DEFAULTS)
    }

    pub fn options_mut(&mut self) -> &mut SocketOptions {
        Arc::make_mut(self.options.get_or_insert_default())
    }

    /// Gives the placeholder the inherited and deferred options. Most sockets never need them there.
    pub fn apply_pending_options(&mut self) {
        let inherits = std::mem::take(&mut self.has_pending_options);
        let deferred = std::mem::take(&mut self.deferred_options);
        if inherits || !deferred.is_empty() {
            self.reuse = Reuse::Never;
            let _ = self.file.with_fd(|fd| {
                if inherits {
                    self.options().replay(fd);
                }
                deferred.apply(self.options(), fd);
                Ok(())
            });
        }
    }

    /// For `WARMWIRE_TCP_NODELAY`. As in libvma, it is as if the program had set the option on a new
    /// socket: it reads back, is inherited, and can be switched off.
    #[cold]
    pub fn switch_nagle_off(&mut self) {
        let options = self.options_mut();
        let option = (libc::IPPROTO_TCP, libc::TCP_NODELAY);
        let on = 1_i32.to_ne_bytes();
        options.stack.no_delay = true;
        options.pass_on(option, &on);
        self.has_set_no_delay = true;
        let _ = (self.file).with_fd(|fd| kernel::set_option(fd, option.0, option.1, &on));
    }

    /// Readies the placeholder for a change that a later socket must not find.
    pub fn alter_placeholder(&mut self) {
        self.apply_pending_options();
        self.reuse = Reuse::Never;
    }

    /// Ends the steering of its source port, for a socket that has gone to the kernel.
    pub fn release_source_port(&mut self) {
        if let Some(port) = self.source_port.take() {
            port.leave_to_kernel();
        }
    }

    /// An address as this socket's family shows it.
    pub fn present(&self, address: SocketAddr, interface: u32) -> SocketAddr {
        let (ip, scope) = match address.ip() {
            IpAddr::V4(ip) if self.v6 => (ip.to_ipv6_mapped(), 0),
            IpAddr::V6(ip) if ip.is_unicast_link_local() => (ip, interface),
            _ => return address,
        };
        SocketAddrV6::new(ip, address.port(), 0, scope).into()
    }
}
