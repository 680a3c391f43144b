//! Finding what a diff starts from.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sandboxer_guest::error::Context;
use sandboxer_guest::tree::Force;

use super::Sandbox;
use crate::changes::{Adoption, Baseline, Outer, Place, synced_path};
use crate::connection::Lease;
use crate::image::Stack;
use crate::lifecycle::Guest;
use crate::snapshot::{SnapshotStorage, share_base};
use crate::state::{Base, Lock, Record, remove_tree};
use crate::task::blocking;
use crate::{Error, ErrorCode, Result};

const NOT_MOVED: &str = "the files were rolled back, but cannot move the diff's base";

/// Why no base can be made of a snapshot's files.
const UNREADABLE: [ErrorCode; 3] =
    [ErrorCode::Unsupported, ErrorCode::TooLarge, ErrorCode::PermissionDenied];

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

    /// Takes back all that syncs have changed of the base. An [`Adoption::interim`] takes their place.
    pub(super) fn forget_syncs(&self, interim: Option<&Path>) -> Result<()> {
        let synced = synced_path(&self.0.folder.baseline());
        match interim {
            Some(interim) => {
                Ok(fs::rename(interim, synced).context(|| "cannot move the diff's base")?)
            }
            None => remove_tree(&synced),
        }
    }

    /// Moves the base to where it was in a snapshot, if that is of this sandbox or of one with the same base.
    pub(super) fn take_syncs_of(&self, storage: &SnapshotStorage) -> Result<()> {
        let ours = self.0.folder.baseline();
        let theirs = storage.first_baseline();
        if !is_one_file(&ours, &theirs) {
            return Ok(());
        }
        self.forget_syncs(None)?;
        if synced_path(&theirs).exists() {
            fs::hard_link(synced_path(&theirs), synced_path(&ours)).context(|| NOT_MOVED)?;
        }
        Ok(())
    }

    /// Prepares the move to a snapshot's base, if that is another one and the sandbox has a repo to apply to.
    pub(super) async fn stage_adoption(
        &self,
        record: &Record,
        storage: &SnapshotStorage,
    ) -> Result<Option<Adoption>> {
        let saved = storage.read()?;
        // Version 1 kept no base in a snapshot, and never moved that of a sandbox.
        let is_own_of_v1 = saved.base.is_none() && saved.snapshot.sandbox_id == record.id;
        if record.source.is_none() || is_own_of_v1 {
            return Ok(None);
        }
        let ours = self.base(record).await?.file();
        if ours.is_none_or(|ours| is_one_file(&ours, &storage.first_baseline())) {
            return Ok(None);
        }
        let (theirs, is_a_base) = match saved.base.filter(|_| !saved.base_is_snapshot) {
            Some(Base::Captured) => (Found::File(storage.first_baseline()), true),
            Some(Base::Empty) => (Found::Empty, true),
            _ => match self.base_of(storage, record).await {
                // Its files cannot be compared, so any of them may differ.
                Err(error) if UNREADABLE.contains(&error.code()) => (Found::Empty, false),
                files => (files?, false),
            },
        };
        self.own_base(record).await?;
        let folder = self.0.folder.clone();
        let staged = blocking(move |unwanted| {
            let stage =
                if is_a_base { Baseline::stage_adoption } else { Baseline::stage_without_base };
            let ours = Baseline::open(&folder.baseline())?;
            stage(&ours, &theirs.open()?, &folder.changes(), unwanted)
        });
        staged.await.map(Some)
    }

    pub(super) fn finish_adoption(&self, adoption: Adoption) -> Result<()> {
        let moved = adoption.finished.persist(synced_path(&self.0.folder.baseline()));
        Ok(moved.map_err(|error| error.error).context(|| NOT_MOVED)?)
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

fn is_one_file(first: &Path, second: &Path) -> bool {
    let inode = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    inode(first).is_some_and(|first| Some(first) == inode(second))
}
