//! Moving a base to where another one is, as a sync would. A rollback to a stranger's snapshot needs that: against
//! the sandbox's own base, all that the repo has gained since would look deleted.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use sandboxer_guest::error::Context;
use sandboxer_guest::tree::bundle::Writer;
use tempfile::TempPath;

use super::baseline::Baseline;
use super::marks;
use super::version::Version;
use crate::{Error, ErrorCode, Result};

/// Two moves of a base. Each takes effect as its [`synced_path`](super::synced_path).
pub(crate) struct Adoption {
    /// Lacks every path at which the two differ. Whichever files the sandbox has, none of those then looks deleted.
    pub interim: TempPath,
    pub finished: TempPath,
}

impl Baseline {
    /// Prepares, in `folder`, the move to what `other` has. This blocks.
    pub fn stage_adoption(
        &self,
        other: &Self,
        folder: &Path,
        unwanted: &AtomicBool,
    ) -> Result<Adoption> {
        let action = || format!("cannot move the diff's base in {folder:?}");
        let mut writer = Writer::new(tempfile::tempfile_in(folder).context(action)?);
        let mut files = BTreeMap::new();
        for path in BTreeSet::from_iter(self.index.nodes.keys().chain(other.index.nodes.keys())) {
            if unwanted.load(Ordering::Relaxed) {
                return Err(Error::new(ErrorCode::Cancelled, "the rollback was cancelled"));
            }
            if self.version_at(path)? == other.version_at(path)? {
                continue;
            }
            let mut copy = None;
            if let Some((blob, contents)) = other.blob(path).zip(other.contents.as_ref()) {
                let (copied, checksum) =
                    contents.copy_unverified(blob, &mut writer).context(action)?;
                contents.verify(blob, checksum)?;
                copy = Some(copied);
            }
            files.insert(path.clone(), copy);
        }
        let mut refs = other.refs().clone();
        // It names a place in the other's bundle.
        refs.values_mut().for_each(|refs| _ = refs.remove(marks::INDEX));

        let contents = writer.file().context(action)?;
        let absent = files.keys().map(|path| (path.clone(), None)).collect();
        Ok(Adoption {
            interim: self.stage_move(&absent, contents, &BTreeMap::new(), folder)?,
            finished: self.stage_move(&files, contents, &refs, folder)?,
        })
    }

    fn version_at(&self, path: &[u8]) -> Result<Option<Version>> {
        let found = self.blob(path).zip(self.contents.as_ref());
        found.map(|(blob, contents)| contents.version(blob)).transpose()
    }
}
