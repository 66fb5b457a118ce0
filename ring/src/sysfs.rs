//! What sysfs says about an interface.

use rustix::fs::{Mode, OFlags};

use crate::Interface;
use crate::descriptor::Descriptor;

/// An interface's directory.
pub struct Directory(String);

impl Directory {
    /// `None` if sysfs is missing, or shows the interfaces of another network namespace.
    pub fn of(interface: &Interface) -> Option<Self> {
        let directory = Self(format!("/sys/class/net/{}", interface.name));
        let mac = interface.mac.map(|byte| format!("{byte:02x}")).join(":");
        (directory.number("ifindex")? == interface.index && directory.text("address")? == mac)
            .then_some(directory)
    }

    pub fn number(&self, name: &str) -> Option<u32> {
        self.text(name)?.parse().ok()
    }

    #[cfg(feature = "verbs")]
    pub fn has(&self, name: &str) -> bool {
        rustix::fs::stat(format!("{}/{name}", self.0)).is_ok()
    }

    /// The last part of what a symbolic link points to.
    #[cfg(feature = "verbs")]
    pub fn link_name(&self, name: &str) -> Option<String> {
        let target = rustix::fs::readlink(format!("{}/{name}", self.0), Vec::new()).ok()?;
        target.to_str().ok()?.rsplit('/').next().map(String::from)
    }

    #[cfg(feature = "verbs")]
    pub fn entries(&self) -> Vec<String> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let opened = rustix::fs::open(&self.0, flags, Mode::empty());
        let Some(directory) = opened.ok().and_then(|fd| Descriptor::keep(fd).ok()) else {
            return Vec::new();
        };
        let (mut names, mut buffer) = (Vec::new(), [std::mem::MaybeUninit::uninit(); 1024]);
        let mut entries = rustix::fs::RawDir::new(&directory, &mut buffer);
        while let Some(Ok(entry)) = entries.next() {
            names.push(entry.file_name().to_string_lossy().into_owned());
        }
        names
    }

    fn text(&self, name: &str) -> Option<String> {
        Some(read(&format!("{}/{name}", self.0))?.trim().to_owned())
    }
}

/// The whole of a file that the kernel writes.
pub fn read(path: &str) -> Option<String> {
    let file = rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let file = Descriptor::keep(file).ok()?;
    let (mut bytes, mut piece) = (Vec::new(), [0; 1024]);
    loop {
        match rustix::io::retry_on_intr(|| rustix::io::read(&file, &mut piece)).ok()? {
            0 => return Some(String::from_utf8_lossy(&bytes).into_owned()),
            len => bytes.extend_from_slice(&piece[..len]),
        }
    }
}
