//! Giving a folder other contents from inside the sandbox. Nothing of the old is touched until all of
//! the new is on the disk beside it.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode};

use super::{Force, Source, Unpack, remove, swap, temporary_name, transfer};
use crate::error::{Context, Fault};

/// The new contents, complete, under a temporary name in the folder. They go when this is dropped.
pub struct Replacement {
    folder: PathBuf,
    name: OsString,
}

impl Replacement {
    /// Takes the tree from `source`, for `owner` if there is one. A failure leaves nothing.
    pub fn stage(
        folder: &Path,
        source: &mut dyn Source,
        owner: Option<(u32, u32)>,
    ) -> Result<Self, Fault> {
        let action = || format!("cannot write in {folder:?}");
        let mode = rustix::fs::stat(folder).context(action)?.st_mode;
        if mode & 0o700 != 0o700 {
            rustix::fs::chmod(folder, Mode::from_raw_mode(mode | 0o700)).context(action)?;
        }
        let name = temporary_name().context(action)?;
        let mut unpack = Unpack::new(&folder.join(&name))?;
        if let Some((uid, gid)) = owner {
            unpack = unpack.owned_by(uid, gid);
        }
        transfer(source, &mut unpack, |_| Ok(()))?;
        Ok(Self { folder: folder.into(), name })
    }

    /// The folder that is to get the new contents.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Swaps the new contents in. The relative paths in `foreign` stay. The rest is removed, not moved
    /// aside: overlayfs cannot move a folder of a lower layer.
    pub fn commit(self, mut foreign: Vec<Vec<u8>>) -> Result<(), Fault> {
        foreign.push(self.name.as_bytes().into());
        swap(&self.folder, &self.folder.join(&self.name), None, &foreign)
            .context(|| format!("cannot replace the contents of {:?}", self.folder))
    }
}

impl Drop for Replacement {
    fn drop(&mut self) {
        let _ = remove(CWD, self.folder.join(&self.name).as_os_str(), Force::Yes);
    }
}
