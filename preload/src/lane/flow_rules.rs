//! Adds and removes a lane's steering rules, together with those that silence the kernel.
//!
//! A frame that the kernel sees before we carry its flow costs nothing; one that it sees afterwards
//! costs the connection. So a rule reaches the ring before the kernel is silenced, and leaves it after.

use std::io;

use warmwire_ring::Rule;
use warmwire_stack::Flow;

use super::Lane;

impl Lane {
    /// Adds all of the rules or none. The caller does not hold the lane's lock.
    pub fn add_rules(&self, rules: &[Rule]) -> io::Result<()> {
        if rules.is_empty() {
            return Ok(());
        }
        let mut steering = self.steering.lock();
        steering.add(rules).map_err(io::Error::other)?;
        if self.silences() {
            let outcome = self.host.keeper.silence(self.interface.index, rules);
            outcome.inspect_err(|_| steering.remove(rules))?;
        }
        Ok(())
    }

    /// After a failure the kernel is still silenced, so the rules stay: we must go on passing these
    /// frames to it.
    pub fn remove_rules(&self, rules: &[Rule]) -> io::Result<()> {
        if !rules.is_empty() {
            if self.silences() {
                self.host.keeper.unsilence(self.interface.index, rules)?;
            }
            self.steering.lock().remove(rules);
        }
        Ok(())
    }

    /// The first half of [`add_rules`](Self::add_rules), for a flow that the kernel still carries.
    pub fn steer_only(&self, rule: &Rule) -> io::Result<()> {
        self.steering.lock().add(&[*rule]).map_err(io::Error::other)
    }

    /// The second half.
    pub fn silence_only(&self, rule: &Rule) -> io::Result<()> {
        self.host.keeper.silence(self.interface.index, &[*rule])
    }

    /// Undoes [`steer_only`](Self::steer_only).
    pub fn unsteer_only(&self, rules: &[Rule]) {
        if !rules.is_empty() {
            self.steering.lock().remove(rules);
        }
    }

    /// Stops the ring from getting these flows through its [`Rule::Ports`] rules, and says whether it
    /// did. They must be exempt from silencing first, since we can no longer pass their frames on.
    pub fn exclude(&self, flows: &[Flow]) -> bool {
        self.steering.lock().exclude(&rules_for(flows))
    }

    /// Undoes [`exclude`](Self::exclude), ignoring unknown flows. Call it before an exemption ends.
    pub fn include(&self, flows: &[Flow]) {
        self.steering.lock().include(&rules_for(flows));
    }

    /// Lets the kernel see these flows although they are on our ports, and spares the ring them where
    /// it can. Says whether the kernel now gets their frames without us.
    pub fn leave_to_kernel(&self, flows: &[Flow]) -> bool {
        if self.host.keeper.exempt(flows).is_err() {
            return false;
        }
        let is_left = self.exclude(flows) || !self.is_diverted;
        if !is_left {
            let _ = self.host.keeper.unexempt(flows);
        }
        is_left
    }

    /// Undoes [`leave_to_kernel`](Self::leave_to_kernel).
    pub fn reclaim(&self, flows: &[Flow]) -> io::Result<()> {
        self.include(flows);
        self.host.keeper.unexempt(flows)
    }

    /// The kernel is silenced even where the ring hides frames from it. A sibling may forward a
    /// flow's frames, and the rules of a device that dies are gone before its connections are.
    fn silences(&self) -> bool {
        self.host.privileges.net_admin
    }
}

fn rules_for(flows: &[Flow]) -> Vec<Rule> {
    let rule = |&Flow { local, remote }: &Flow| Rule::Flow { local, remote };
    flows.iter().map(rule).collect()
}
