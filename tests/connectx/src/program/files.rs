//! The device nodes and the sysfs tree through which libibverbs finds a card.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::Mode;
use rustix::mount::{self, MountFlags, MountPropagationFlags};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use softverbs::kernel::link::Link;

use crate::options::Card;

const NODES: &str = "/dev/infiniband";

/// They exist only in the mount namespace of this process and the program.
pub struct DeviceFiles {
    /// The nodes' device number, as sysfs shows it.
    number: String,
}

impl DeviceFiles {
    /// What libibverbs reads in place of `/sys`.
    pub const SYSFS: &str = "/dev/connectx";
    /// Every node is made at the start, since the program may leave this mount namespace.
    pub const MOST_DEVICES: usize = 64;

    /// Call it while the process has one thread.
    pub fn mount() -> io::Result<Self> {
        // SAFETY: the descriptor table stays shared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
        let one_way = MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC;
        mount::mount_change("/", one_way)?;
        readable_by_all(|| {
            replace_dev()?;
            fs::create_dir(NODES)?;
            // libibverbs accepts only a character device, and a user namespace cannot make one.
            for index in 0..Self::MOST_DEVICES {
                bind(Path::new("/dev/null"), &node(index))?;
            }
            publish("class/infiniband_verbs/abi_version", "6")
        })?;
        let number = fs::metadata("/dev/null")?.rdev();
        Ok(Self {
            number: format!("{}:{}", libc::major(number), libc::minor(number)),
        })
    }

    /// Shows device `index` to libibverbs. That of a bond is named as a card's with hardware LAG is.
    pub fn add(&self, index: usize, card: Card, link: &Link) -> io::Result<()> {
        let (vendor, device) = (Card::PCI_VENDOR, card.pci_device());
        let alias = format!("pci:v{vendor:08X}d{device:08X}sv{vendor:08X}sd00000001bc02sc00i00");
        let name = format!("mlx5_{}{index}", if link.is_bond { "bond_" } else { "" });
        let guid = link.eui64();
        let groups = guid
            .chunks(2)
            .map(|it| format!("{:02x}{:02x}", it[0], it[1]));
        let guid = groups.collect::<Vec<_>>().join(":");
        readable_by_all(|| {
            for (file, text) in [
                ("node_type", "1: CA"),
                ("node_guid", &guid),
                ("device/modalias", &alias),
            ] {
                publish(&format!("class/infiniband/{name}/{file}"), text)?;
            }
            for (file, text) in [
                ("ibdev", name.as_str()),
                ("dev", &self.number),
                ("abi_version", "1"),
                ("device/modalias", &alias),
            ] {
                publish(&format!("staged/{file}"), text)?;
            }
            // Another process may be listing the devices, so this one appears whole.
            fs::rename(Path::new(Self::SYSFS).join("staged"), listing(index))
        })
    }

    pub fn remove(&self, index: usize) -> io::Result<()> {
        fs::remove_dir_all(listing(index))
    }

    /// The device whose node is at `path`.
    pub fn index_of(path: &Path) -> Option<usize> {
        (0..Self::MOST_DEVICES).find(|&index| node(index) == path)
    }

    /// A name for a file that takes the place of an open node. What a program maps of it shows
    /// under the nodes' directory in `/proc/self/maps`, as a real card's pages do.
    pub fn context_path(index: usize) -> PathBuf {
        node(index).with_extension("context")
    }
}

fn node(index: usize) -> PathBuf {
    format!("{NODES}/uverbs{index}").into()
}

fn listing(index: usize) -> PathBuf {
    Path::new(DeviceFiles::SYSFS).join(format!("class/infiniband_verbs/uverbs{index}"))
}

/// The program may change user.
fn readable_by_all(make: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    let original = rustix::process::umask(Mode::WGRP | Mode::WOTH);
    let outcome = make();
    rustix::process::umask(original);
    outcome
}

fn publish(file: &str, text: &str) -> io::Result<()> {
    let path = Path::new(DeviceFiles::SYSFS).join(file);
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(path, format!("{text}\n"))
}

/// Covers `/dev` with a copy, so that adding to it leaves the machine's own alone.
fn replace_dev() -> io::Result<()> {
    let original = File::open("/dev")?;
    mount::mount("tmpfs", "/dev", "tmpfs", MountFlags::NOSUID, c"mode=755")?;
    for entry in fs::read_dir(format!("/proc/self/fd/{}", original.as_raw_fd()))? {
        let entry = entry?;
        let copy = Path::new("/dev").join(entry.file_name());
        if [NODES, DeviceFiles::SYSFS].map(Path::new).contains(&&*copy) {
            continue;
        }
        if entry.file_name() == "ptmx" {
            // The kernel looks for `pts` beside this node, and finds none beside a bind mount.
            symlink("pts/ptmx", copy)?;
        } else if entry.file_type()?.is_symlink() {
            symlink(fs::read_link(entry.path())?, copy)?;
        } else {
            bind(&entry.path(), &copy)?;
        }
    }
    Ok(())
}

fn bind(source: &Path, target: &Path) -> io::Result<()> {
    if source.is_dir() {
        fs::create_dir(target)?;
    } else {
        File::create(target)?;
    }
    Ok(mount::mount_bind_recursive(source, target)?)
}
