//! The choices of the random sequences.

use std::ffi::c_int;

pub trait Choices {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T;

    /// Each flag has one chance in three.
    fn some_of(&mut self, flags: &[c_int]) -> c_int;
}

impl Choices for fastrand::Rng {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.usize(..choices.len())]
    }

    fn some_of(&mut self, flags: &[c_int]) -> c_int {
        let chosen = flags.iter().filter(|_| self.u8(..3) == 0);
        chosen.fold(0, |all, flag| all | flag)
    }
}
