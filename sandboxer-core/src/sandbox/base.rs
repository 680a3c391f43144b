//! Finding what a diff starts from.

use std::path::PathBuf;

use sandboxer_guest::tree::Force;

use super::Sandbox;
use crate::changes::{Base, Baseline, Outer, Place};
use crate::snapshot::Slot;
use crate::state::Record;
use crate::{Error, ErrorCode, Result, workspace};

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

    /// This blocks.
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
        match (record.base, &record.slot) {
            (Base::Captured, _) => Ok(Found::File(self.0.folder.baseline())),
            (Base::Empty, _) => Ok(Found::Empty),
            (Base::Frozen, Some(key)) => match Slot::open(self.0.broker.state(), key).await? {
                Some(slot) => base_of(&slot, record).await,
                None => Ok(Found::Missing),
            },
            _ => Ok(Found::Missing),
        }
    }
}

/// That of a frozen tree is made when it is first wanted, and then shared.
pub(super) async fn base_of(slot: &Slot, asker: &Record) -> Result<Found> {
    if !slot.baseline().exists() {
        if !slot.tree().is_dir() {
            let error = Error::new(
                ErrorCode::Unsupported,
                "the snapshot is an image with no base for a diff",
            );
            return Err(error
                .with_hint("create a sandbox from it, and take a `workspace` snapshot of that"));
        }
        let outer = asker.source.as_deref().and_then(Outer::of);
        let slot = slot.clone();
        let captured = workspace::blocking(move |unwanted| {
            let place = Place::Folder(slot.tree(), Force::No);
            Baseline::capture(&place, outer.as_ref(), None, &slot.baseline(), unwanted)
        });
        captured.await?;
    }
    Ok(Found::File(slot.baseline()))
}
