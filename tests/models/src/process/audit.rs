//! What must hold whenever no call is under way.

use super::{Process, Socket};
use crate::descriptors::{Description, ENTRIES, Table};
use crate::sys::kernel::{self, Files};

/// Asserts that the table and the entries agree with the kernel. Gives the file at each number from
/// 3 on, with `-` for a gap.
pub fn compare(table: &Table<Socket>, files: &Files) -> String {
    let check = |fd| {
        let name = files.get(fd).ok();
        if name.is_none() && !ENTRIES.is_known(fd) {
            return '-';
        }
        let placeholder = name.filter(|&name| files.is_placeholder(name));
        let held = table.hold(fd).map(|socket| socket.name);
        assert_eq!(held, placeholder, "the tables disagree on {fd}");
        assert_eq!(ENTRIES.is_claimed(fd), held.is_some(), "the entry of {fd}");
        table.inspect(fd, |socket| {
            assert_eq!(Some(socket.name), name, "the tables disagree on {fd}");
            assert_eq!(socket.file().entry(), ENTRIES.get(fd));
            assert!(socket.file().has_number(fd));
        });
        name.expect("a closed number has an entry")
    };
    let listing: String = Files::public_numbers().map(check).collect();
    listing.trim_end_matches('-').into()
}

impl Process {
    /// Like [`compare`], and asserts that exactly the sockets without a number were released, once.
    /// It then closes the rest, after which nothing may be left.
    pub fn audit(&self) -> String {
        let files = kernel::files().clone();
        let listing = compare(&self.table, &files);
        assert!(!files.has_private_copies(), "a copy outlived its calls");
        self.assert_released(|name| !listing.contains(name));
        for fd in Files::public_numbers().filter(|&fd| files.get(fd).is_ok()) {
            self.close(fd);
        }
        self.assert_released(|_| true);
        listing
    }

    fn assert_released(&self, is_due: impl Fn(char) -> bool) {
        let released = self.lane.released.borrow();
        for &name in self.sockets.borrow().iter() {
            let times = released.iter().filter(|&&it| it == name).count();
            assert_eq!(times, usize::from(is_due(name)), "releases of {name}");
        }
    }
}
