//! What the host asks of the roles that change its own folders: `apply` and `swap`.
//!
//! They are processes of their own so that they finish even if their caller is killed. Each is given
//! the path of a file that holds its plan, and removes that file. It exits with 0 once it has an
//! answer: on stdout, nothing, or a fault's kind and its message on a line each.

use std::ffi::OsString;

use rustix::fs::Stat;
use serde::{Deserialize, Serialize};

use crate::tree::Mtime;
use crate::tree::bundle::Blob;
use crate::tree::inventory::Info;

/// The plan of `apply`, whose stdin is the bundle that holds the new contents.
#[derive(Debug, Serialize, Deserialize)]
pub struct JournalledApply {
    /// The changes.
    pub apply: Apply,
    /// A file to remove once all are made.
    pub unfinished: Option<OsString>,
}

/// Changes to a folder, to be made all together.
#[derive(Debug, Serialize, Deserialize)]
pub struct Apply {
    /// The folder that the other paths are relative to.
    pub folder: OsString,
    /// Sorted by path.
    pub steps: Vec<Step>,
    /// Folders to make if they are missing, outermost first, each with its mode and any time.
    pub folders: Vec<(Vec<u8>, u32, Option<Mtime>)>,
    /// The mode of any other folder that has to be made.
    pub folder_mode: u32,
}

/// A change to one path.
#[derive(Debug, Serialize, Deserialize)]
pub struct Step {
    /// Relative to the folder.
    pub path: Vec<u8>,
    /// What the host found there. If that has changed since, nothing is applied.
    pub found: Option<Identity>,
    /// `None` to delete it.
    pub new: Option<NewFile>,
}

/// A file or a link to write.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct NewFile {
    pub blob: Blob,
    pub mode: u32,
    /// Its modification time. `None` for the time of writing.
    pub modified: Option<Mtime>,
    /// A path that has the same contents, or gets them in an earlier step, and is to be the same file.
    pub same_as: Option<Vec<u8>>,
}

/// A fingerprint of a file's metadata, which differs once the file has been written or replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    inode: u64,
    size: u64,
    modified: Mtime,
    changed: Option<Mtime>,
}

impl From<&Stat> for Identity {
    fn from(stat: &Stat) -> Self {
        let changed = Mtime { seconds: stat.st_ctime as _, nanos: stat.st_ctime_nsec as _ };
        Self {
            inode: stat.st_ino as _,
            size: stat.st_size as _,
            modified: stat.into(),
            // Reading a file that keeps its owner out takes a `chmod`, which is a change too.
            changed: (stat.st_mode & 0o400 != 0).then_some(changed),
        }
    }
}

impl From<&Info> for Identity {
    fn from(info: &Info) -> Self {
        let changed = (info.mode & 0o400 != 0).then_some(info.changed);
        Self { inode: info.inode, size: info.size, modified: info.modified, changed }
    }
}

/// The plan of `swap`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Swap {
    /// Done in order.
    pub folders: Vec<SwapFolder>,
    /// A file to remove once all are done.
    pub unfinished: OsString,
}

/// The arguments of one [`swap`](crate::tree::swap).
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct SwapFolder {
    pub folder: OsString,
    pub incoming: OsString,
    pub aside: OsString,
    pub foreign: Vec<Vec<u8>>,
}
