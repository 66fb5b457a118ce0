//! `struct tcp_info`, by offset, since libc's copy ends early.

use super::sys::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Established,
    SynSent,
    SynReceived,
    FinWait1,
    FinWait2,
    TimeWait,
    Closed,
    CloseWait,
    LastAck,
    Listen,
    Closing,
}

pub const TCP_INFO_LEN: usize = 232;

pub struct TcpInfo(pub [u8; TCP_INFO_LEN]);

impl TcpInfo {
    /// What the program is told.
    #[track_caller]
    pub fn of(fd: c_int) -> Self {
        let (mut bytes, mut len) = ([0; TCP_INFO_LEN], TCP_INFO_LEN as socklen_t);
        let (to, len) = (bytes.as_mut_ptr(), &raw mut len);
        call!(getsockopt(fd, SOL_TCP, TCP_INFO, to, len)).must();
        Self(bytes)
    }

    /// What the kernel knows.
    #[track_caller]
    pub fn in_kernel(fd: c_int) -> Self {
        let (mut bytes, mut len) = ([0; TCP_INFO_LEN], TCP_INFO_LEN as socklen_t);
        let (to, len) = (bytes.as_mut_ptr(), &raw mut len);
        unseen!(SYS_getsockopt, fd, SOL_TCP, TCP_INFO, to, len).must();
        Self(bytes)
    }

    pub fn state(&self) -> State {
        use State::*;
        let opening = [Established, SynSent, SynReceived, FinWait1, FinWait2];
        let closing = [TimeWait, Closed, CloseWait, LastAck, Listen, Closing];
        [&opening[..], &closing].concat()[usize::from(self.0[0]) - 1]
    }

    pub fn options(&self) -> u8 {
        self.0[5]
    }

    pub fn send_mss(&self) -> u32 {
        self.word(16)
    }

    /// Segments in flight, or the length of a listener's queue.
    pub fn unacknowledged(&self) -> u32 {
        self.word(24)
    }

    /// Segments selectively acknowledged, or a listener's backlog.
    pub fn sacked(&self) -> u32 {
        self.word(28)
    }

    pub fn path_mtu(&self) -> u32 {
        self.word(60)
    }

    pub fn rtt(&self) -> u32 {
        self.word(68)
    }

    pub fn advertised_mss(&self) -> u32 {
        self.word(84)
    }

    pub fn bytes_acknowledged(&self) -> u64 {
        self.long(120)
    }

    pub fn bytes_received(&self) -> u64 {
        self.long(128)
    }

    pub fn segments(&self) -> u32 {
        self.word(136) + self.word(140)
    }

    pub fn data_segments_sent(&self) -> u32 {
        self.word(156)
    }

    pub fn unsent(&self) -> u32 {
        self.word(144)
    }

    pub fn send_window(&self) -> u32 {
        self.word(228)
    }

    fn word(&self, at: usize) -> u32 {
        u32::from_ne_bytes(self.0[at..at + 4].try_into().expect("4 bytes"))
    }

    fn long(&self, at: usize) -> u64 {
        u64::from_ne_bytes(self.0[at..at + 8].try_into().expect("8 bytes"))
    }
}
