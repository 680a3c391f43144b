//! Files that the tracer has found, and whose they are.

use std::collections::HashMap;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;

use rustix::fs::{AtFlags, FileType, Mode, OFlags, Stat};
use rustix::io::Result;

use super::call::{ALLOW, Call, Outcome};
use super::permissions::Protections;
use crate::owner::{self, Owner};
use crate::sys::ptrace::Tracee;

/// How many owners of pipes and sockets are remembered. Nothing tells when one of them has gone.
const MAX_UNNAMED: usize = 4096;

/// A descriptor that only names a file.
pub struct Node {
    pub fd: OwnedFd,
    pub stat: Stat,
}

impl Node {
    pub fn new(fd: OwnedFd) -> Result<Self> {
        Ok(Self { stat: rustix::fs::fstat(&fd)?, fd })
    }

    /// A path that leads to it, even if it is a link. The tracer's working folder is its own `/proc/self/fd`.
    pub fn path(&self) -> PathBuf {
        self.fd.as_raw_fd().to_string().into()
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.stat.st_mode)
    }

    pub fn mode(&self) -> Mode {
        Mode::from_raw_mode(self.stat.st_mode)
    }

    pub fn is(&self, other: &Stat) -> bool {
        (self.stat.st_dev, self.stat.st_ino) == (other.st_dev, other.st_ino)
    }

    /// The owner that its filesystem remembers.
    pub fn remembered(&self) -> Option<Owner> {
        Owner::read(&self.stat, |to| rustix::fs::getxattr(self.path(), owner::ATTRIBUTE, to))
    }
}

/// A file that a call is making. Other tracees can find it before that call's exit gives it its owner.
pub struct Birth {
    folder: Node,
    name: Vec<u8>,
    owner: Owner,
}

impl Birth {
    pub fn find(&self) -> Result<Node> {
        Node::new(match self.name.is_empty() {
            true => rustix::io::fcntl_dupfd_cloexec(&self.folder.fd, 0)?,
            false => rustix::fs::openat(
                &self.folder.fd,
                &self.name[..],
                OFlags::PATH | OFlags::NOFOLLOW,
                Mode::empty(),
            )?,
        })
    }
}

/// The sandbox's filesystems.
pub struct Files {
    /// The one user that really exists, as the tracer sees it.
    real_uid: u32,
    pub proc_device: u64,
    terminal_device: u64,
    /// Those of pipes and sockets that have no name.
    unnamed_devices: [u64; 2],
    /// By inode.
    terminals: HashMap<u64, Owner>,
    unnamed: HashMap<(u64, u64), Owner>,
    pub births: HashMap<Tracee, Birth>,
    pub protections: Protections,
}

impl Files {
    /// Call it once the sandbox's root is the tracer's.
    pub fn new() -> Result<Self> {
        let pipe = rustix::pipe::pipe()?.0;
        let socket = rustix::net::socket(
            rustix::net::AddressFamily::UNIX,
            rustix::net::SocketType::STREAM,
            None,
        )?;
        Ok(Self {
            real_uid: rustix::process::geteuid().as_raw(),
            proc_device: rustix::fs::stat("/proc")?.st_dev,
            terminal_device: rustix::fs::stat("/dev/pts")?.st_dev,
            unnamed_devices: [rustix::fs::fstat(pipe)?.st_dev, rustix::fs::fstat(socket)?.st_dev],
            terminals: HashMap::new(),
            unnamed: HashMap::new(),
            births: HashMap::new(),
            protections: Protections::read(),
        })
    }

    /// Whether it is the host's, as `/dev/null` is. The kernel's own answers about it are right.
    pub fn is_foreign(&self, node: &Node) -> bool {
        node.stat.st_uid != self.real_uid
    }

    /// For a tracee that has been killed in its call: gives anything that it has made its owner.
    pub fn complete_birth(&mut self, tracee: Tracee) {
        let Some(birth) = self.births.remove(&tracee) else { return };
        if let Some(node) = birth.find().ok().filter(|node| node.remembered().is_none()) {
            let _ = self.give(&node, birth.owner);
        }
    }

    pub fn give(&mut self, node: &Node, owner: Owner) -> Result<()> {
        let Stat { st_dev, st_ino, .. } = node.stat;
        if st_dev == self.terminal_device {
            self.terminals.insert(st_ino, owner);
        } else if self.unnamed_devices.contains(&st_dev) {
            if self.unnamed.len() == MAX_UNNAMED {
                self.unnamed.clear();
            }
            self.unnamed.insert((st_dev, st_ino), owner);
        } else {
            owner.write(&node.path(), AtFlags::empty())?;
        }
        Ok(())
    }
}

impl Call<'_> {
    pub fn owner_of(&self, node: &Node) -> Owner {
        let files = &self.tracer.files;
        let Stat { st_dev, st_ino, st_uid, st_gid, .. } = node.stat;
        let is_new = |birth: &&Birth| birth.find().is_ok_and(|it| it.is(&node.stat));
        if files.is_foreign(node) {
            Owner { uid: st_uid, gid: st_gid }
        } else if st_dev == files.proc_device {
            self.owner_in_proc(node)
        } else if st_dev == files.terminal_device {
            files.terminals.get(&st_ino).copied().unwrap_or_default()
        } else if files.unnamed_devices.contains(&st_dev) {
            // To spare every `pipe` and `socket` a stop, one that nobody was given is taken to be the asker's.
            files.unnamed.get(&(st_dev, st_ino)).copied().unwrap_or(self.credentials.owner())
        } else {
            node.remembered()
                .or_else(|| Some(files.births.values().find(is_new)?.owner))
                .unwrap_or_default()
        }
    }
}

/// New files.
impl Call<'_> {
    pub fn owner_for_new(&self, folder: &Node) -> Owner {
        match folder.mode().contains(Mode::SGID) {
            true => Owner { gid: self.owner_of(folder).gid, ..self.credentials.owner() },
            false => self.credentials.owner(),
        }
    }

    /// Says whose the entry is while this call is under way. With no name, `folder` is the file itself.
    pub fn expect_owner(&mut self, folder: Node, name: Vec<u8>, owner: Owner) {
        self.tracer.files.births.insert(self.tracee, Birth { folder, name, owner });
    }

    /// Gives what the call has made its owner, unless another process has got there first.
    pub fn adopt(&mut self, node: &Node, owner: Owner) -> Outcome {
        let is_set_group = node.kind().is_file() && node.mode().contains(Mode::SGID | Mode::XGRP);
        if node.remembered().is_none() && !self.tracer.files.is_foreign(node) {
            self.tracer.files.give(node, owner)?;
            if is_set_group && !self.keeps_set_group(owner.gid) {
                rustix::fs::chmod(node.path(), node.mode() - Mode::SGID)?;
            }
        }
        ALLOW
    }
}
