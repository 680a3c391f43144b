//! Images: the store in the state directory, and the layers that sandboxes add to them.
//!
//! ```text
//! images/                       locked, shared, by whoever adds to it, and alone by a prune
//!     names/HASH                a name, and the digest that it stands for
//!     records/DIGEST/           image.json, config.json, users/ and bases/
//!     blobs/DIFF_ID             a layer's tar, compressed as it came
//!     layers/CHAIN-VARIANT/     tree/ has that layer unpacked, for one map of ids
//!     saved/KEY/                tree/ has what a sandbox wrote; users/ says who rests on it
//!     steps/KEY                 the files that a step of a build gave
//!     caches/KEY/               a cache mount of builds
//!     staging/KEY/              a pull or an import that is under way, locked
//! ```
//!
//! Each thing is made in a staging folder and renamed into place, and only after all that it refers to.

mod compression;
mod config;
mod export;
mod files;
mod helper;
mod ingest;
mod name;
mod obtain;
mod prune;
#[cfg(feature = "registry")]
mod registry;
mod root;
pub mod saved;
mod stack;
mod staging;
mod steps;
mod store;
mod volumes;

use jiff::Timestamp;
use sandboxer_guest::layer::Amount;
use serde::Serialize;

pub(crate) use compression::open_archive;
pub(crate) use config::ARCHITECTURES;
pub(crate) use export::Commit;
pub(crate) use ingest::Intake;
pub(crate) use name::{Digest, Name};
pub(crate) use obtain::must_be_a_name;
pub(crate) use root::{Root, Workspace};
pub(crate) use saved::ImageScreen;
pub(crate) use stack::Stack;
pub(crate) use steps::{DiffIds, StepRecord, StepWork};
pub(crate) use store::Store;
pub(crate) use volumes::VolumeFolder;

use crate::model::printable;
use crate::{Error, ErrorCode};

/// The author of every layer that a sandbox commits.
pub const AUTHOR: &str = "sandboxer";
/// The version of each JSON file that is kept here, and of a sandbox's or a snapshot's stack.
const VERSION: u32 = 1;
/// The most that an image, or what a sandbox has written, may expand to.
pub(crate) const LIMIT: Amount =
    Amount { bytes: crate::snapshot::MAX_BYTES, entries: crate::workspace::MAX_ENTRIES };

/// An image in the state directory. Any of its names finds it, and so does its digest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Image {
    /// `sha256:` and 64 digits: as its registry or its OCI layout gave it, or else that of its configuration.
    pub digest: String,
    /// Its names. It may have none.
    pub names: Vec<String>,
    /// The bytes in the files of its layers.
    pub size: u64,
    /// When it was pulled, imported or committed.
    #[cfg_attr(feature = "schema", schemars(with = "String", extend("format" = "date-time")))]
    pub added_at: Timestamp,
    /// The first of the paths that it has, and a sandbox will lack in whole or in part: devices, sockets,
    /// and files with extended attributes that only the host's root could set.
    pub omits: Vec<String>,
    /// The credentials that were left out when it was exported.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub withheld: Vec<String>,
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    let message = format!("the image is damaged: {}", printable(&cause.to_string()));
    Error::new(ErrorCode::StateCorrupt, message)
}
