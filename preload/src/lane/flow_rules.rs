//! Adds and removes a lane's steering rules, together with those that silence the kernel.
//!
//! A frame that the kernel sees before we carry its flow costs nothing; one that it sees afterwards
//! costs the connection. So a rule reaches the ring before the kernel is silenced, and leaves it after.

use std::io;

use warmwire_ring::Rule;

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

    /// The kernel is silenced even where the ring hides frames from it. A sibling may forward a
    /// flow's frames, and the rules of a device that dies are gone before its connections are.
    fn silences(&self) -> bool {
        self.host.privileges.net_admin
    }
}
