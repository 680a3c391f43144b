//! Files with an image's owners that are mounted in sandboxes: the mounts of a build, and a group's volumes.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use sandboxer_guest::error::Context;
use sandboxer_guest::layer::{Placement, Report};
use sandboxer_guest::plan::ids::IdMap;
use sandboxer_guest::plan::launch::VolumeSource;
use sandboxer_guest::plan::layers::{RootFs, Task};

use super::helper::make_tree;
use super::store::TREE;
use super::{Digest, Intake, LIMIT, Stack, Store};
use crate::model::random;
use crate::{ErrorCode, Result};

/// A folder in the state directory that holds one file or tree. No sandbox sees the folder itself, so none can
/// put a link in the tree's place.
pub struct VolumeFolder {
    store: Store,
    path: PathBuf,
    ids: IdMap,
}

impl VolumeFolder {
    /// The folder is made if it is missing. Its parent must be the caller's own.
    pub fn at(store: &Store, path: PathBuf, ids: &IdMap) -> Result<Self> {
        if !path.exists() {
            make_tree(&path, ids)?;
        }
        Ok(Self { store: store.clone(), path, ids: ids.clone() })
    }

    pub fn is_filled(&self) -> bool {
        self.path.join(TREE).symlink_metadata().is_ok()
    }

    pub fn source(&self) -> VolumeSource {
        VolumeSource::Path(self.store.relative(&self.path.join(TREE)))
    }

    /// A new path beside it, for a tar.
    pub fn scratch(&self) -> Result<PathBuf> {
        Ok(self.path.with_file_name(format!("{:016x}", random()?)))
    }

    /// Fills it with the one source in a tar, which is then removed. Gives what was left out.
    pub async fn fill(&self, tar: &Path, placement: Placement) -> Result<Vec<String>> {
        let placement = Placement { to: format!("/{TREE}"), takes_top: true, ..placement };
        let to = RootFs::Plain(self.store.relative(&self.path));
        let report = self.store.place(&self.ids, to, tar, placement).await?;
        fs::remove_file(tar).context(|| format!("cannot remove {tar:?}"))?;
        Ok(report.omitted)
    }

    /// Makes it an empty folder.
    pub async fn leave_empty(&self, owner: Option<String>, mode: u32) -> Result<()> {
        let path = self.scratch()?;
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(tar::EntryType::Directory);
        header.set_size(0);
        let mut tar = tar::Builder::new(Vec::new());
        tar.append_data(&mut header, ".", std::io::empty())
            .and_then(|()| fs::write(&path, tar.into_inner()?))
            .context(|| format!("cannot write {path:?}"))?;
        let placement =
            Placement { is_archive: true, owner, mode: Some(mode), ..Placement::default() };
        self.fill(&path, placement).await.map(drop)
    }

    /// Writes what an image has at `pattern` to a tar. Gives that, and the number of its entries.
    pub async fn select_from(
        &self,
        image: &Digest,
        pattern: String,
        intake: &Intake,
    ) -> Result<(PathBuf, u64)> {
        let trees = Stack::of_image(&self.store, image.clone(), intake).await?.trees(&self.store);
        let tar = self.scratch()?;
        match self.store.select(&self.ids, trees, vec![pattern], &tar).await {
            Err(error) if error.code() == ErrorCode::FileNotFound => Ok((tar, 0)),
            report => Ok((tar, report?.amount.entries)),
        }
    }
}

impl Store {
    /// Writes the sources that `patterns` name in some unpacked layers to the new file `tar`.
    pub(super) async fn select(
        &self,
        ids: &IdMap,
        from: Vec<String>,
        patterns: Vec<String>,
        tar: &Path,
    ) -> Result<Report> {
        self.run(ids, Task::Select { from, patterns, to: self.relative(tar), limit: LIMIT }, None)
            .await
    }

    pub(super) async fn place(
        &self,
        ids: &IdMap,
        to: RootFs,
        tar: &Path,
        placement: Placement,
    ) -> Result<Report> {
        let tar = File::open(tar).context(|| format!("cannot read {tar:?}"))?;
        self.run(ids, Task::Place { to, placement, limit: LIMIT }, Some(tar)).await
    }
}
