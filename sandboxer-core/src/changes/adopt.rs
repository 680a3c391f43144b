//! Moving a base to where another one is, as a sync would. A rollback to a stranger's snapshot needs that: against
//! the sandbox's own base, all that the repo has gained since would look deleted.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use sandboxer_guest::error::Context;
use sandboxer_guest::tree::bundle::{Blob, Writer};
use tempfile::TempPath;

use super::baseline::Baseline;
use super::version::Version;
use super::{RelPath, marks};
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
        let absent = self.differences(other, unwanted)?;
        let mut files = absent.clone();
        for (path, copy) in &mut files {
            check(unwanted)?;
            if let Some((blob, contents)) = other.blob(path).zip(other.contents.as_ref()) {
                let (copied, checksum) =
                    contents.copy_unverified(blob, &mut writer).context(action)?;
                contents.verify(blob, checksum)?;
                *copy = Some(copied);
            }
        }
        let mut refs = other.refs().clone();
        // It names a place in the other's bundle.
        refs.values_mut().for_each(|refs| _ = refs.remove(marks::INDEX));

        let contents = writer.file().context(action)?;
        Ok(Adoption {
            interim: self.stage_move(&absent, contents, &BTreeMap::new(), folder)?,
            finished: self.stage_move(&files, contents, &refs, folder)?,
        })
    }

    /// Prepares the move for a snapshot that does not say what the repo held. Where its `files` differ from this base,
    /// either side may have made the change. So the base goes without those paths for good. This blocks.
    pub fn stage_without_base(
        &self,
        files: &Self,
        folder: &Path,
        unwanted: &AtomicBool,
    ) -> Result<Adoption> {
        let absent = self.differences(files, unwanted)?;
        let empty = tempfile::tempfile_in(folder)
            .context(|| format!("cannot move the diff's base in {folder:?}"))?;
        let stage = || self.stage_move(&absent, &empty, &BTreeMap::new(), folder);
        Ok(Adoption { interim: stage()?, finished: stage()? })
    }

    /// The move that removes every path at which `other` differs.
    fn differences(
        &self,
        other: &Self,
        unwanted: &AtomicBool,
    ) -> Result<BTreeMap<RelPath, Option<Blob>>> {
        let mut absent = BTreeMap::new();
        for path in BTreeSet::from_iter(self.index.nodes.keys().chain(other.index.nodes.keys())) {
            check(unwanted)?;
            if self.version_at(path)? != other.version_at(path)? {
                absent.insert(path.clone(), None);
            }
        }
        Ok(absent)
    }

    fn version_at(&self, path: &[u8]) -> Result<Option<Version>> {
        let found = self.blob(path).zip(self.contents.as_ref());
        found.map(|(blob, contents)| contents.version(blob)).transpose()
    }
}

fn check(unwanted: &AtomicBool) -> Result<()> {
    if unwanted.load(Ordering::Relaxed) {
        return Err(Error::new(ErrorCode::Cancelled, "the rollback was cancelled"));
    }
    Ok(())
}
