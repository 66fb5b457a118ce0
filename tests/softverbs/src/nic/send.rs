//! The send queue.

use rustix::io::{Errno, Result};

use super::Nic;
use super::completion::{Completion, Frees};
use super::queue_pair::failed;
use crate::abi::{self, Sge, Wc};
use crate::controls::{Counter, FaultKind};
use crate::wire::ETHERNET_LEN;

/// The most payload in one TSO request.
pub const MAX_TSO: u32 = 256 * 1024;
/// How much of a frame mlx5 copies into the descriptor.
const INLINE_HEADER_LEN: u64 = 18;

pub struct Tso<'a> {
    pub header: &'a [u8],
    pub segment_size: u16,
}

pub struct SendRequest<'a> {
    pub wr_id: u64,
    pub flags: u32,
    /// With `SEND_INLINE`, the caller vouches that these point at readable memory.
    pub sges: &'a [Sge],
    pub tso: Option<Tso<'a>>,
}

impl SendRequest<'_> {
    fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }

    fn len(&self) -> u64 {
        self.sges.iter().map(|sge| u64::from(sge.length)).sum()
    }
}

impl Nic {
    /// Sends requests until one is refused, all with one system call.
    pub fn post_sends<'a>(
        &mut self,
        handle: usize,
        mut requests: impl Iterator<Item = Result<SendRequest<'a>>>,
    ) -> Result<()> {
        let outcome = requests.try_for_each(|request| {
            let request = request?;
            self.admit(handle, &request)?;
            self.execute(handle, &request);
            Ok(())
        });
        let qp = &mut self.qps[handle];
        if let Some(cable) = &mut self.cable {
            qp.outbox.divert(|message| {
                let is_sent = cable.send(message, &self.link);
                Counter::CableSends.add(is_sent.into());
                is_sent
            });
        }
        let lost = qp.outbox.flush(&qp.ring.socket);
        if lost > 0 {
            Counter::TxDropped.add(lost);
        }
        self.settle();
        outcome
    }

    /// The checks that the provider makes while posting.
    fn admit(&self, handle: usize, request: &SendRequest<'_>) -> Result<()> {
        let qp = &self.qps[handle];
        let cap = &qp.request.cap;
        if !matches!(qp.state, abi::QPS_RTS | abi::QPS_ERR)
            || qp.sends_posted - qp.sends_freed >= cap.max_send_wr.into()
            || request.sges.len() > cap.max_send_sge as usize
            || request.has(abi::SEND_INLINE) && request.len() > cap.max_inline_data.into()
        {
            return Err(Errno::NOMEM);
        }
        let well_formed = match &request.tso {
            Some(tso) => {
                (ETHERNET_LEN..=qp.request.max_tso_header.into()).contains(&tso.header.len())
                    && request.len() <= MAX_TSO.into()
            }
            None => request.len() >= INLINE_HEADER_LEN,
        };
        if !well_formed || request.has(abi::SEND_IP_CSUM) && !self.settings.checksum {
            return Err(Errno::INVAL);
        }
        Ok(())
    }

    fn execute(&mut self, handle: usize, request: &SendRequest<'_>) {
        let outcome = self.transmit(handle, request);
        let qp = &mut self.qps[handle];
        qp.sends_posted += 1;
        let signaled = qp.request.signal_all || request.has(abi::SEND_SIGNALED);
        let wc = match outcome {
            Ok(()) => {
                let opcode = if request.tso.is_some() {
                    abi::WC_TSO
                } else {
                    abi::WC_SEND
                };
                signaled.then(|| Wc {
                    wr_id: request.wr_id,
                    opcode,
                    qp_num: qp.number,
                    ..Wc::default()
                })
            }
            Err(status) => Some(failed(request.wr_id, qp.number, status)),
        };
        let cq = qp.request.send_cq;
        if let Some(wc) = wc {
            self.completions.push(
                cq,
                Completion {
                    wc,
                    qp: handle,
                    frees: Frees::SendsUpTo(qp.sends_posted),
                },
            );
        }
        if outcome.is_err() {
            return self.fail_qp(handle);
        }
        for (counter, applies) in [
            (Counter::Sends, true),
            (Counter::SignaledSends, signaled),
            (Counter::InlineSends, request.has(abi::SEND_INLINE)),
            (Counter::TsoSends, request.tso.is_some()),
        ] {
            if applies {
                counter.bump();
            }
        }
        if let Some(fault) = self.settings.fault_after_send() {
            self.deliver_all_arrivals();
            match fault {
                FaultKind::QpError => self.fail_qp(handle),
                FaultKind::CqError => self.completions.wreck(cq),
                FaultKind::DeviceFatal => self.fail_device(),
            }
            self.settle();
        }
    }

    /// Puts the frame in the outbox, or returns the status of the error completion.
    fn transmit(
        &mut self,
        handle: usize,
        request: &SendRequest<'_>,
    ) -> std::result::Result<(), u32> {
        let qp = &mut self.qps[handle];
        if qp.state == abi::QPS_ERR {
            return Err(abi::WC_WR_FLUSH_ERR);
        }
        qp.gathered.clear();
        qp.gathered
            .extend_from_slice(request.tso.as_ref().map_or(&[], |tso| tso.header));
        for sge in request.sges.iter().filter(|sge| sge.length > 0) {
            let start = if request.has(abi::SEND_INLINE) {
                sge.addr as *const u8
            } else {
                self.memory
                    .translate(qp.request.pd, sge, false)
                    .ok_or(abi::WC_LOC_PROT_ERR)?
            };
            // SAFETY: the memory is registered, or else the caller vouches for it.
            qp.gathered.extend_from_slice(unsafe {
                std::slice::from_raw_parts(start, sge.length as usize)
            });
        }
        match &request.tso {
            Some(Tso {
                segment_size: 0, ..
            }) => return Err(abi::WC_LOC_QP_OP_ERR),
            Some(Tso {
                header,
                segment_size,
            }) => {
                qp.outbox.push_segmented(
                    &qp.gathered,
                    header.len(),
                    usize::from(*segment_size),
                    self.link.mtu,
                );
            }
            None => qp
                .outbox
                .push(&mut qp.gathered, request.has(abi::SEND_IP_CSUM)),
        }
        Ok(())
    }
}
