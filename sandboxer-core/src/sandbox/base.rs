//! Finding what a diff starts from.

use std::path::PathBuf;

use sandboxer_guest::tree::Force;

use super::Sandbox;
use crate::changes::{Baseline, Outer, Place};
use crate::snapshot::SnapshotStorage;
use crate::state::{Base, Record};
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
    /// The repo as it was when the first of its ancestors became ready.
    pub(super) async fn base(&self, record: &Record) -> Result<Found> {
        match (record.base, &record.storage) {
            (Base::Captured, _) => Ok(Found::File(self.0.folder.baseline())),
            (Base::Empty, _) => Ok(Found::Empty),
            (Base::Frozen, Some(key)) => {
                match SnapshotStorage::open(self.0.manager.state(), key).await? {
                    Some(storage) => base_of(&storage, record).await,
                    None => Ok(Found::Missing),
                }
            }
            _ => Ok(Found::Missing),
        }
    }
}

/// The base for a diff since a snapshot. A frozen tree's is made when first wanted, and then shared.
pub(super) async fn base_of(storage: &SnapshotStorage, asker: &Record) -> Result<Found> {
    if !storage.baseline().exists() {
        if !storage.tree().is_dir() {
            let error = Error::new(
                ErrorCode::Unsupported,
                "the snapshot is an image with no base for a diff",
            );
            return Err(error
                .with_hint("create a sandbox from it, and take a `workspace` snapshot of that"));
        }
        let outer = asker.source.as_deref().and_then(Outer::of);
        let storage = storage.clone();
        let captured = blocking(move |unwanted| {
            let place = Place::Folder(storage.tree(), Force::No);
            Baseline::capture(&place, outer.as_ref(), None, &storage.baseline(), unwanted)
        });
        captured.await?;
    }
    Ok(Found::File(storage.baseline()))
}
