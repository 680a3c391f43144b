//! What messages say about trees of files. As in [`message`](super::message), position counts.

use std::ffi::{OsStr, OsString};

use rustix::fs::{Stat, Timespec, Timestamps};
use serde::{Deserialize, Serialize};

/// One step through a tree. The name of the first is ignored: the destination gives it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Entry {
    /// Enters a folder, until the matching `Up`.
    Dir {
        name: OsString,
        mode: u32,
        mtime: Mtime,
    },
    Up,
    /// Followed by its contents.
    File {
        name: OsString,
        mode: u32,
        mtime: Mtime,
    },
    Link {
        name: OsString,
        target: OsString,
        mtime: Mtime,
    },
    /// What is named and left out: a pipe, a socket or a device; see also `Pack::lenient`.
    Special {
        name: OsString,
    },
    /// Another name of the earlier file at `first`, which is relative to the root.
    HardLink {
        name: OsString,
        first: OsString,
    },
}

impl Entry {
    /// Its name in the folder that is open.
    pub fn name(&self) -> Option<&OsStr> {
        match self {
            Self::Dir { name, .. }
            | Self::File { name, .. }
            | Self::Link { name, .. }
            | Self::HardLink { name, .. }
            | Self::Special { name } => Some(name),
            Self::Up => None,
        }
    }
}

/// A modification time, since the Unix epoch.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[allow(missing_docs)]
pub struct Mtime {
    pub seconds: i64,
    pub nanos: u32,
}

impl Mtime {
    /// For `utimensat`. The time of access stays as it is.
    pub fn timestamps(self) -> Timestamps {
        Timestamps {
            last_access: Timespec { tv_sec: 0, tv_nsec: rustix::fs::UTIME_OMIT },
            last_modification: Timespec { tv_sec: self.seconds, tv_nsec: self.nanos.into() },
        }
    }
}

impl From<&Stat> for Mtime {
    fn from(stat: &Stat) -> Self {
        Self { seconds: stat.st_mtime as _, nanos: stat.st_mtime_nsec as _ }
    }
}

/// A question about many paths of a tree, which [`inventory`](crate::tree::inventory) answers.
#[derive(Debug, Serialize, Deserialize)]
pub enum Query {
    /// A `Found` for each entry of each folder.
    List(Vec<Vec<u8>>),
    /// For each file or link, a `Found` with no name, and then `Data`.
    Fetch(Vec<Vec<u8>>),
}
