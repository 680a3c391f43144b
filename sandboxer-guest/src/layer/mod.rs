//! The layers of an image: as the tars of the OCI image specification, and as the folders of an
//! overlay.
//!
//! Unlike a [`tree`](crate::tree), a layer has owners, set-id bits and extended attributes. So this
//! runs as root of the image's user namespace, in the role `layers`.

mod attributes;
mod copy;
mod entry;
mod merge;
mod pack;
mod select;
mod stubs;
#[cfg(test)]
mod tests;
mod unpack;

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::{Fault, FaultKind};

pub(crate) use attributes::mark_opaque;
pub use copy::copy;
pub use entry::Entry;
pub use merge::{Merge, measure};
pub use pack::pack;
pub use select::{Filter, Output, Selection, Source, TREES, Verdict};
pub use stubs::remove_stub;
pub use unpack::place::{Placement, place};
pub use unpack::unpack;

/// In a tar, a name with this in front deletes the name from the layers below.
pub const WHITEOUT: &[u8] = b".wh.";
/// In a tar, this name hides all that the layers below have in its folder.
pub const OPAQUE: &str = ".wh..wh..opq";
/// How many omissions are named.
const MAX_OMITTED: usize = 20;

/// What becomes of the owners that a layer gives its files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Owners {
    /// All files are this process's.
    #[default]
    Dropped,
    /// They are the files' own.
    Real,
    /// All files are this process's, and [remember](crate::owner) theirs.
    Remembered,
}

/// An amount of files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Amount {
    pub bytes: u64,
    pub entries: u64,
}

/// What a layer holds.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// Its size.
    pub amount: Amount,
    /// The first of the paths that were left out, or whose extended attributes were.
    pub omitted: Vec<String>,
}

impl Report {
    /// Counts one entry.
    fn count(&mut self, bytes: u64, limit: Amount) -> Result<(), Fault> {
        self.amount.bytes = self.amount.bytes.saturating_add(bytes);
        self.amount.entries += 1;
        if self.amount.bytes > limit.bytes || self.amount.entries > limit.entries {
            return Err(Fault::new(FaultKind::TooLarge, "it expands past its limit"));
        }
        Ok(())
    }

    fn omit(&mut self, path: &Path) {
        let path = Path::new("/").join(path).to_string_lossy().into_owned();
        if self.omitted.len() < MAX_OMITTED && !self.omitted.contains(&path) {
            self.omitted.push(path);
        }
    }
}
