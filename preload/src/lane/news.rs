//! Knowing without a system call that the kernel has announced no change to the network.

use warmwire_host::network::Network;

use super::Host;
use crate::sys::input_flag::InputFlag;

/// Locked after the network.
pub(super) struct News {
    flag: InputFlag,
    /// How many of the network's descriptors the flag stands for.
    watched: usize,
}

impl News {
    #[inline]
    pub fn is_quiet(&self, network: &Network) -> bool {
        !self.flag.is_raised() && self.watched == network.news_descriptors().count()
    }
}

/// Spares [`Host::catch_up`] its system call. It belongs to the service thread.
pub struct NewsWatch(&'static Host);

impl NewsWatch {
    pub fn start(host: &'static Host) -> Self {
        let flag = InputFlag::new().inspect_err(|error| {
            tracing::debug!("each connection asks for route changes: {error}")
        });
        *host.news.lock() = flag.ok().map(|flag| News { flag, watched: 0 });
        let watch = Self(host);
        watch.renew();
        watch
    }

    /// Comes after the changes have been read.
    pub fn renew(&self) {
        let network = self.0.network.lock();
        self.0.news.lock().take_if(|news| {
            let is_stale = !news.is_quiet(&network);
            news.watched = network.news_descriptors().count();
            is_stale && news.flag.watch(network.news_descriptors()).is_err()
        });
    }
}

impl Drop for NewsWatch {
    fn drop(&mut self) {
        self.0.end_news_watch();
    }
}

impl Host {
    /// The service thread then makes no more io_uring calls, which a new seccomp filter may forbid.
    pub fn end_news_watch(&self) {
        *self.news.lock() = None;
    }
}
