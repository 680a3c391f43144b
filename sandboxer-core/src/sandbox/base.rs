//! Finding what a diff starts from.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use sandboxer_guest::error::Context;
use sandboxer_guest::tree::Force;

use super::Sandbox;
use crate::changes::{Baseline, Outer, Place, synced_path};
use crate::connection::Lease;
use crate::image::Stack;
use crate::lifecycle::Guest;
use crate::snapshot::{SnapshotStorage, share_base};
use crate::state::{Base, Lock, Record, remove_tree};
use crate::task::blocking;
use crate::{Error, ErrorCode, Result};

/// A base that is ready to be read.
#[derive(Clone)]
pub(super) enum Found {
    Missing,
    Empty,
    File(PathBuf),
}

impl Found {
    pub fn file(self) -> Option<PathBuf> {
        if let Self::File(path) = self { Some(path) } else { None }
    }

    /// Reads the base, which blocks.
    pub fn open(&self) -> Result<Baseline> {
        match self {
            Self::File(path) => Baseline::open(path),
            Self::Empty => Ok(Baseline::default()),
            Self::Missing => {
                let error =
                    Error::new(ErrorCode::Unsupported, "the sandbox has no base to compare with");
                Err(error.with_hint(
                    "its warnings, or those of its parent, say why; `download` still works",
                ))
            }
        }
    }
}

impl Sandbox {
    /// The right to move the base, which a sync and a rollback need.
    pub(super) async fn lock_base(&self) -> Result<Lock> {
        let changes = self.0.folder.changes();
        let _ = fs::create_dir(&changes);
        Lock::on_path(&changes).await
    }

    /// Gives the sandbox a base under a name of its own, in place of one that it shares with a frozen repo.
    pub(super) async fn own_base(&self, record: &Record) -> Result<()> {
        if record.base == Base::Captured {
            return Ok(());
        }
        let found = self.base(record).await?;
        let Some(shared) = found.clone().file() else { return found.open().map(drop) };
        let folder = &self.0.folder;
        let lock = folder.lock().await?;
        let mut record = folder.read()?;
        if !folder.baseline().exists() {
            share_base(&shared, &folder.baseline())?;
        }
        record.base = Base::Captured;
        folder.write(&lock, &record)
    }

    /// Takes back all that syncs have changed of the base.
    pub(super) fn forget_syncs(&self) -> Result<()> {
        remove_tree(&synced_path(&self.0.folder.baseline()))
    }

    /// Moves the base to where it was in a snapshot, if that is of this sandbox or of one with the same base.
    pub(super) fn take_syncs_of(&self, storage: &SnapshotStorage) -> Result<()> {
        let ours = self.0.folder.baseline();
        let theirs = storage.first_baseline();
        let inode = |path: &PathBuf| path.metadata().ok().map(|file| (file.dev(), file.ino()));
        if inode(&ours) == inode(&theirs) && synced_path(&theirs).exists() {
            let linked = fs::hard_link(synced_path(&theirs), synced_path(&ours));
            linked.context(|| "the files were rolled back, but cannot move the diff's base")?;
        }
        Ok(())
    }

    /// The repo as it was when the first of its ancestors became ready.
    pub(super) async fn base(&self, record: &Record) -> Result<Found> {
        match (record.base, &record.storage) {
            (Base::Captured, _) => Ok(Found::File(self.0.folder.baseline())),
            (Base::Empty, _) => Ok(Found::Empty),
            (Base::Frozen, Some(key)) => {
                match SnapshotStorage::open(self.0.manager.state(), key).await? {
                    Some(storage) => self.base_of(&storage, record).await,
                    None => Ok(Found::Missing),
                }
            }
            _ => Ok(Found::Missing),
        }
    }

    /// The base for a diff since a snapshot. That of trees or layers is made when first wanted, and then shared.
    pub(super) async fn base_of(&self, storage: &SnapshotStorage, asker: &Record) -> Result<Found> {
        if !storage.baseline().exists() {
            let (place, _lease) = self.workspace_in(storage, asker).await?;
            let outer = asker.source.as_deref().and_then(Outer::of);
            let storage = storage.clone();
            blocking(move |unwanted| {
                Baseline::capture(&place, outer.as_ref(), None, &storage.baseline(), unwanted)
            })
            .await?;
        }
        Ok(Found::File(storage.baseline()))
    }

    /// Where a snapshot's workspace can be read, for as long as any lease lives.
    async fn workspace_in(
        &self,
        storage: &SnapshotStorage,
        asker: &Record,
    ) -> Result<(Place, Option<Lease>)> {
        if storage.tree().is_dir() {
            return Ok((Place::Folder(storage.tree(), Force::No), None));
        }
        let manager = &self.0.manager;
        let saved = storage.read()?;
        if !saved.snapshot.is_layers() || manager.backend_for(asker)?.layered().is_none() {
            let error = Error::new(
                ErrorCode::Unsupported,
                "the snapshot is an image with no base for a diff",
            );
            return Err(error
                .with_hint("create a sandbox from it, and take a `workspace` snapshot of that"));
        }
        let mut reader = asker.clone();
        reader.plan.workdir = saved.profile.workdir();
        reader.plan.ids = crate::host::ids::kind_of(&Stack::read(&storage.path())?.ids);
        let Guest { channel, lease } = manager.start_on_snapshot(&reader, storage).await?;
        Ok((Place::workspace(channel, reader.superuser()), Some(lease)))
    }
}
