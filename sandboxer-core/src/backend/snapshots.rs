//! A backend's own kind of snapshot.

use std::path::{Path, PathBuf};

use async_trait::async_trait;
use serde_json::Value;

use super::SandboxContext;
use crate::profile::Profile;
use crate::snapshot::SnapshotStorage;
use crate::state::StateDir;
use crate::{Error, ErrorCode, Result, SnapKind};

/// What a backend has saved.
#[derive(Default)]
#[non_exhaustive]
pub struct Saved {
    /// In bytes.
    pub size: u64,
    /// The paths inside that it does not hold.
    pub omits: Vec<PathBuf>,
}

/// Takes snapshots of a backend's own kind, and keeps them once their sandbox is gone.
///
/// Only [`save`](Self::save) and [`discard`](Self::discard) are required. To restore one is the work of
/// [`Backend::create`](super::Backend::create). The hidden methods are for the built-in engines.
#[async_trait]
pub trait Snapshots: Send + Sync {
    /// Saves a sandbox's files. Its workload is paused; or, with
    /// [`ColdSnapshots`](super::Capability::ColdSnapshots), it has been stopped.
    async fn save(&self, context: &SandboxContext, storage: &SnapshotStorage) -> Result<Saved>;

    /// Prepares a rollback, and changes nothing of the sandbox. A start with the handle that this gives
    /// runs on the snapshot's files, and a start with the old handle still runs on the old ones.
    #[doc(hidden)]
    async fn stage_rollback(&self, _: &SandboxContext, _: &SnapshotStorage) -> Result<Value> {
        Err(Error::new(ErrorCode::Unsupported, "a custom snapshot cannot be rolled back to"))
    }

    /// Keeps the files that the context's handle stands for, and removes the others.
    #[doc(hidden)]
    async fn finish_rollback(&self, _context: &SandboxContext) -> Result<()> {
        Ok(())
    }

    /// The kind of its snapshots.
    #[doc(hidden)]
    fn kind(&self) -> SnapKind {
        SnapKind::Custom
    }

    /// The image that goes by `name` in the engine of `storage`, whoever made it.
    #[doc(hidden)]
    async fn holder(&self, _storage: &SnapshotStorage, _name: &str) -> Result<Option<String>> {
        Ok(None)
    }

    /// The image that goes by `name` in the engine that `profile` would use, if that can be reached.
    #[doc(hidden)]
    async fn find(&self, _state: &StateDir, _profile: &Profile, _name: &str) -> Option<String> {
        None
    }

    /// Makes the snapshot go by `name` in the engine. Whatever did so before must not be lost.
    #[doc(hidden)]
    async fn give_name(&self, _storage: &SnapshotStorage, _name: &str) -> Result<()> {
        Ok(())
    }

    /// Removes all that was made for the snapshot, and its names. Finding nothing is a success.
    async fn discard(&self, storage: &SnapshotStorage) -> Result<()>;

    /// Takes its names from a snapshot that sandboxes may still be using.
    #[doc(hidden)]
    async fn take_names(&self, _storage: &SnapshotStorage) -> Result<()> {
        Ok(())
    }

    /// Writes the snapshot as one new file.
    async fn export(&self, _storage: &SnapshotStorage, _to: &Path) -> Result<()> {
        Err(stays_here(self.kind()))
    }

    /// Fills an empty storage from such a file, which is not trusted and may expand to `max_bytes`.
    async fn import(
        &self,
        _storage: &SnapshotStorage,
        _from: &Path,
        _max_bytes: u64,
    ) -> Result<Saved> {
        Err(stays_here(self.kind()))
    }

    /// Chooses the engine for a storage that is about to be filled: that of the sandbox, if there is one.
    #[doc(hidden)]
    fn prepare(&self, _storage: &SnapshotStorage, _context: Option<&SandboxContext>) -> Result<()> {
        Ok(())
    }
}

fn stays_here(kind: SnapKind) -> Error {
    Error::new(
        ErrorCode::Unsupported,
        format!("a {kind} snapshot cannot be moved to or from a file"),
    )
    .with_hint("take a snapshot of the kind `workspace`")
}
