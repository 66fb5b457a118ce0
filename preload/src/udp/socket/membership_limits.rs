//! Keeps a socket within `igmp_max_memberships` and `optmem_max`, so that it can always take back
//! every membership.
//!
//! While only the twin has some of them, the kernel would let the socket join too many more. So the
//! twin is the judge: it must be able to hold them all.

use std::os::fd::{AsRawFd, RawFd};

use rustix::io::{Errno, Result};

use super::State;
use crate::udp::address::Ip;
use crate::udp::source_filter::{SourceFilter, Subject};

fn size(memberships: &[(Subject, SourceFilter)]) -> usize {
    (memberships.iter().map(|(_, it)| 1 + it.sources.len())).sum()
}

impl State {
    /// Makes the program's call for a group that no ring carries.
    pub(super) fn change_within_limits(
        &self,
        group: Ip,
        apply: impl Fn(RawFd) -> Result<()>,
    ) -> Result<()> {
        if !self.lacks_memberships(!group.is_v4()) {
            return self.file.with_fd(apply);
        }
        let before = self.uncarried(group).unwrap_or_default();
        self.file.with_fd(apply)?;
        let after = self.uncarried(group).unwrap_or_default();
        if size(&after) <= size(&before) {
            return Ok(());
        }
        self.try_on_twin(group).inspect_err(|_| {
            for (subject, _) in after {
                let old = before.iter().find(|it| it.0.interface == subject.interface);
                let _ = self.file.with_fd(|fd| match old {
                    Some((_, filter)) => subject.write(fd, filter),
                    None => {
                        subject.leave(fd);
                        Ok(())
                    }
                });
            }
        })
    }

    /// Has the twin join, for a moment, what only the socket has. The network sees no change.
    fn try_on_twin(&self, changed: Ip) -> Result<()> {
        let Some(twin) = &self.twins[usize::from(!changed.is_v4())] else {
            return Ok(());
        };
        let others =
            (self.partly_carried()).filter(|&it| it != changed && it.is_v4() == changed.is_v4());
        let mut memberships = (others.chain([changed]))
            .filter_map(|it| self.uncarried(it))
            .flatten();
        let mut joined = Vec::new();
        let outcome = memberships.try_for_each(|(subject, filter)| {
            match subject.join(twin.as_raw_fd(), &filter) {
                Ok(()) => joined.push(subject),
                Err(error @ (Errno::NOBUFS | Errno::NOMEM)) => return Err(error),
                Err(_) => {}
            }
            Ok(())
        });
        joined.iter().for_each(|it| it.leave(twin.as_raw_fd()));
        outcome
    }
}
