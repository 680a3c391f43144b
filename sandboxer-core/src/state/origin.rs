//! Where a sandbox was made, so that its record is not taken for one's own on another machine that
//! shares the state directory, or in a copy of that directory.

use std::fs::{self, Metadata};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use sandboxer_guest::error::Context;
use sandboxer_guest::plan::launch::{EXIT_REASON, SOCKET};
use serde::{Deserialize, Serialize};

use super::{Folder, Presence, ProcessStamp, Record, pid_scope};
use crate::Result;

/// The variable that gives an earlier name of this machine, or the name of one that is gone for good.
pub(crate) const FORMER_HOST: &str = "SANDBOXER_FORMER_HOST";

/// A machine, and a sandbox's folder as that machine sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Origin {
    host: String,
    /// A hash of `/etc/machine-id`, which is not to be shown.
    machine: String,
    boot_id: String,
    folder: PathBuf,
    inode: u64,
}

/// What a record is to the process that reads it.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Location {
    Here,
    /// Its folder has come here from another path, and is there no longer.
    Moved,
    /// The sandbox belongs to the folder that this one was copied from.
    Copied,
    OtherHost,
}

impl Origin {
    pub fn of(folder: &Folder) -> Result<Self> {
        let metadata = fs::metadata(folder.path()).map_err(|error| folder.failed("read", error))?;
        Self::at(folder.path(), &metadata)
    }

    pub(super) fn at(folder: &Path, metadata: &Metadata) -> Result<Self> {
        Ok(Self {
            host: host_name(),
            machine: machine(),
            boot_id: pid_scope().context(|| "cannot read /proc")?.0,
            folder: folder.into(),
            inode: metadata.ino(),
        })
    }

    /// Within one boot a new name changes nothing. After it, both must fit: machines that were cloned
    /// share an id, and two others may share a name.
    pub fn is_this_host(&self) -> bool {
        pid_scope().is_ok_and(|(boot_id, _)| boot_id == self.boot_id)
            || self.host == host_name() && self.machine == machine()
            || std::env::var(FORMER_HOST).is_ok_and(|name| name == self.host)
    }
}

impl Record {
    /// The name of the machine that the sandbox is on, if that is not this one.
    pub fn other_host(&self) -> Option<String> {
        let origin = self.origin.as_ref().filter(|origin| !origin.is_this_host())?;
        Some(origin.host.clone())
    }

    /// Where the sandbox is, for a record that was read from `folder`. A record of version 1 is `Here`.
    pub fn location(&self, folder: &Folder) -> Location {
        if self.other_host().is_some() {
            return Location::OtherHost;
        }
        let Some(origin) = &self.origin else { return Location::Here };
        let Ok(ours) = fs::metadata(folder.path()) else { return Location::Here };
        let original = fs::metadata(&origin.folder).ok().filter(|it| it.ino() == origin.inode);
        match original {
            Some(original) if is_same(&original, &ours) => Location::Here,
            Some(_) => Location::Copied,
            // A move to another filesystem is a copy too, but one whose original was deleted.
            None if ours.ino() != origin.inode && self.runs_in_another_folder(folder) => {
                Location::Copied
            }
            None => Location::Moved,
        }
    }

    /// Whether its guest or shim runs, and holds a folder that is neither `folder` nor deleted.
    fn runs_in_another_folder(&self, folder: &Folder) -> bool {
        let stamp = ProcessStamp::deserialize(&self.handle).ok();
        let Some(stamp) = stamp.filter(|stamp| stamp.presence() == Presence::Running) else {
            return false;
        };
        folder.is_held_elsewhere_by(&Path::new("/proc").join(stamp.pid.to_string()))
    }
}

impl Folder {
    /// Whether any process of this sandbox holds a folder that is neither this one nor deleted.
    pub fn is_in_use_elsewhere(&self) -> bool {
        let mut processes = fs::read_dir("/proc").into_iter().flatten().flatten();
        processes.any(|process| self.is_held_elsewhere_by(&process.path()))
    }

    /// `process` is a folder of `/proc`. The kernel adds " (deleted)" to a deleted path, so none matches.
    fn is_held_elsewhere_by(&self, process: &Path) -> bool {
        let Ok(descriptors) = fs::read_dir(process.join("fd")) else {
            // A guest hides its descriptors from an ordinary user, but not its mounts.
            let mounts = fs::read(process.join("mountinfo")).unwrap_or_default();
            let home = format!("/{}/home ", self.id());
            return String::from_utf8_lossy(&mounts).contains(&home) && !self.has_listener();
        };
        let exit_reason = Path::new(self.id().as_str()).join(EXIT_REASON);
        let ours = fs::metadata(self.path().join(EXIT_REASON)).ok();
        descriptors.flatten().map(|descriptor| descriptor.path()).any(|descriptor| {
            let is_another = |held: Metadata| ours.as_ref().is_none_or(|it| !is_same(it, &held));
            descriptor.read_link().is_ok_and(|path| path.ends_with(&exit_reason))
                && fs::metadata(descriptor).is_ok_and(is_another)
        })
    }

    /// Whether anything listens on the sandbox's socket. Nothing does on the copy of a socket.
    fn has_listener(&self) -> bool {
        let Ok(dir) = fs::File::open(self.path()) else { return false };
        let socket = format!("/proc/self/fd/{}/{SOCKET}", dir.as_raw_fd());
        UnixStream::connect(socket).is_ok()
    }
}

fn is_same(one: &Metadata, other: &Metadata) -> bool {
    one.dev() == other.dev() && one.ino() == other.ino()
}

fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

fn machine() -> String {
    let id = fs::read("/etc/machine-id").unwrap_or_default();
    blake3::hash(&[b"sandboxer", id.trim_ascii()].concat()).to_hex()[..32].into()
}
