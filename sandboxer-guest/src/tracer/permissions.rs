//! What a user may do with a file.

use rustix::fs::{FileType, Mode};
use rustix::io::{Errno, Result};
use rustix::thread::CapabilitySet;

use super::call::{Call, require};
use super::nodes::Node;

pub const READ: u32 = 4;
pub const WRITE: u32 = 2;
/// For a file, to run it.
pub const SEARCH: u32 = 1;

/// The host's `fs.protected_*` settings.
pub struct Protections {
    symlinks: u8,
    hardlinks: u8,
    regular: u8,
    fifos: u8,
}

impl Protections {
    pub fn read() -> Self {
        let level = |name, usual| {
            let text = std::fs::read_to_string(format!("/proc/sys/fs/protected_{name}"));
            text.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(usual)
        };
        // Before Linux 5.17 only root may read them. These are what systemd sets.
        Self {
            symlinks: level("symlinks", 1),
            hardlinks: level("hardlinks", 1),
            regular: level("regular", 1),
            fifos: level("fifos", 1),
        }
    }
}

impl Call<'_> {
    /// The three bits of `mode` that hold for the caller.
    pub fn own_bits(&self, mode: u32, owner: crate::owner::Owner) -> u32 {
        match self.credentials.user.files == owner.uid {
            true => mode >> 6 & 7,
            false if self.credentials.is_in(owner.gid) => mode >> 3 & 7,
            false => mode & 7,
        }
    }

    pub fn permits(&self, node: &Node, wanted: u32) -> bool {
        let mode = node.stat.st_mode;
        let is_for_all = mode & (wanted * 0o111) == wanted * 0o111;
        // Not even root runs a file that nobody may run.
        let can_override = node.kind().is_dir() || wanted & SEARCH == 0 || mode & 0o111 != 0;
        is_for_all
            || can_override && self.has(CapabilitySet::DAC_OVERRIDE)
            || self.tracer.files.is_foreign(node)
            || self.own_bits(mode, self.owner_of(node)) & wanted == wanted
            || self.is_own_descriptors(node)
    }

    pub fn must_permit(&self, node: &Node, wanted: u32) -> Result<()> {
        require(self.permits(node, wanted), Errno::ACCESS)
    }

    pub fn owns(&self, node: &Node) -> bool {
        self.has(CapabilitySet::FOWNER) || self.owner_of(node).uid == self.credentials.user.files
    }

    pub fn must_own(&self, node: &Node) -> Result<()> {
        require(self.owns(node), Errno::PERM)
    }

    /// Whether a file of this group may keep its set-group-id bit.
    pub fn keeps_set_group(&self, group: u32) -> bool {
        self.credentials.is_in(group) || self.has(CapabilitySet::FSETID)
    }

    pub fn must_add_to(&self, folder: &Node) -> Result<()> {
        self.must_permit(folder, WRITE | SEARCH)
    }

    pub fn must_remove_from(&self, folder: &Node, node: &Node) -> Result<()> {
        self.must_add_to(folder)?;
        require(
            !folder.mode().contains(Mode::SVTX) || self.owns(node) || self.owns(folder),
            Errno::PERM,
        )
    }

    /// Whether `node` is a stranger's, in a sticky folder that `writers` may write to.
    fn is_planted(&self, folder: &Node, node: &Node, writers: Mode) -> bool {
        folder.mode().contains(Mode::SVTX)
            && folder.mode().intersects(writers)
            && ![self.credentials.user.files, self.owner_of(folder).uid]
                .contains(&self.owner_of(node).uid)
    }

    pub fn must_follow(&self, folder: &Node, link: &Node, is_last: bool) -> Result<()> {
        let is_guarded = is_last && self.tracer.files.protections.symlinks > 0;
        require(!is_guarded || !self.is_planted(folder, link, Mode::WOTH), Errno::ACCESS)
    }

    /// For an `open` with `O_CREAT` of what is there.
    pub fn must_reuse(&self, folder: &Node, node: &Node) -> Result<()> {
        let protections = &self.tracer.files.protections;
        let writers = match (node.kind(), protections.regular, protections.fifos) {
            (FileType::RegularFile, 0, _) | (FileType::Fifo, _, 0) => Mode::empty(),
            (FileType::RegularFile, 2, _) | (FileType::Fifo, _, 2) => Mode::WOTH | Mode::WGRP,
            _ => Mode::WOTH,
        };
        require(!self.is_planted(folder, node, writers), Errno::ACCESS)
    }

    pub fn must_link_to(&self, node: &Node) -> Result<()> {
        let is_set_id =
            node.mode().contains(Mode::SUID) || node.mode().contains(Mode::SGID | Mode::XGRP);
        let is_safe = || node.kind().is_file() && !is_set_id && self.permits(node, READ | WRITE);
        require(
            self.tracer.files.protections.hardlinks == 0 || self.owns(node) || is_safe(),
            Errno::PERM,
        )
    }
}
