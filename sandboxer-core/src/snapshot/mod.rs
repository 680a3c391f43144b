//! Snapshots, and the part of the state directory that holds them.
//!
//! ```text
//! snapshots/KEY/            a storage: locked, shared, by whoever reads or fills it
//!     record.json           what it holds
//!     tree/                 a frozen workspace, never written again
//!     home/ tmp/ var-tmp/   the workload's other folders, likewise
//!     *.modes               the true modes of what, in one of those, its owner may not read
//!     baseline              what a diff against it starts from
//!     record.base           what the diffs of its sandbox started from, as its descendants' do
//!     users/SANDBOX_ID      one for each sandbox that rests on it
//!     ...                   whatever a backend keeps for its own kind
//! snapshots/names/NAME      a link to a storage, for each id, and for each label as `LABEL@PROJECT_HASH`
//! ```
//!
//! A storage becomes a snapshot when the link of its id is made, and stops being one when that is
//! removed. A storage with no such link, no user and no lock is garbage, however it came to be so.

mod entries;
mod file;
mod fingerprint;
mod frozen;
mod names;
mod part;
mod storage;

use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::lossy;
use crate::{Error, Result, SandboxId};

pub(crate) use file::{Header, Opened, Output};
pub(crate) use fingerprint::fingerprint;
pub(crate) use frozen::{Thawed, freeze, freeze_in_place, locked};
pub(crate) use names::Names;
pub(crate) use part::Part;
pub use storage::SnapshotStorage;
pub(crate) use storage::{SnapshotRecord, share_base};

/// The most contents that a snapshot may hold, unless an import is told otherwise.
pub(crate) const MAX_BYTES: u64 = 64 << 30;

const ID_PREFIX: &str = "snap-";

crate::model::words! {
    /// What a [`Snapshot`] holds.
    SnapKind {
        /// The workspace alone. It restores on every backend.
        Workspace,
        /// The workspace, the workload's home, `/tmp` and `/var/tmp`, which restore on every backend. Or, of an
        /// image on `namespace`, the whole filesystem, which restores there.
        Filesystem,
        /// A Podman container's filesystem.
        Podman,
        /// A Docker container's filesystem.
        Docker,
        /// A Multipass instance's disk.
        Multipass,
        /// Whatever a backend from another crate saves. [`Snapshot::backend`] names that.
        Custom,
    }
}

/// The files of a sandbox as of one moment. Its id or its label finds it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Snapshot {
    /// `snap-` and 16 hexadecimal digits.
    pub snapshot_id: String,
    /// Its other name, which no other snapshot of its project has.
    pub label: Option<String>,
    /// The project that its label belongs to. A snapshot of format 1 has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub project: Option<String>,
    /// Whether a rollback took it, of what it replaced. A sandbox keeps its last three until it is destroyed.
    #[serde(default)]
    pub automatic: bool,
    /// What it holds.
    pub kind: SnapKind,
    /// For the kind `custom`, and for the whole filesystem of an image: the backend that holds it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backend: Option<String>,
    /// The bytes in its files, or in all layers of its image.
    pub size: u64,
    /// When it was taken.
    #[cfg_attr(feature = "schema", schemars(with = "String", extend("format" = "date-time")))]
    pub created_at: Timestamp,
    /// The sandbox that it was taken of.
    pub sandbox_id: SandboxId,
    /// What it leaves out (the first thousand): pipes, sockets, devices and what could not be read,
    /// relative to the workspace unless they lie elsewhere. `/` stands for all that lies outside the folders
    /// of a `filesystem` snapshot, where the workload can write there too.
    #[serde(serialize_with = "lossy::all")]
    pub omits: Vec<PathBuf>,
    /// The credentials that were left out when it was exported: files, and variables as `env.NAME`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub withheld: Vec<String>,
}

impl Snapshot {
    /// Whether it is made of frozen trees, and is no backend's own.
    pub(crate) fn is_trees(&self) -> bool {
        matches!(self.kind, SnapKind::Workspace | SnapKind::Filesystem) && self.backend.is_none()
    }

    /// Whether it is made of layers in the store of images.
    pub(crate) fn is_layers(&self) -> bool {
        self.kind == SnapKind::Filesystem && self.backend.is_some()
    }

    /// A snapshot with a new id, no label and no files.
    pub(crate) fn new(kind: SnapKind, sandbox_id: SandboxId, project: String) -> Result<Self> {
        let snapshot_id = format!("{ID_PREFIX}{:016x}", crate::model::random()?);
        Ok(Self {
            snapshot_id,
            label: None,
            project: Some(project),
            automatic: false,
            withheld: Vec::new(),
            backend: None,
            kind,
            size: 0,
            created_at: Timestamp::now(),
            sandbox_id,
            omits: Vec::new(),
        })
    }
}

/// Its id.
impl AsRef<str> for Snapshot {
    fn as_ref(&self) -> &str {
        &self.snapshot_id
    }
}

pub(crate) fn is_id(name: &str) -> bool {
    name.strip_prefix(ID_PREFIX).is_some_and(crate::model::is_random)
}

/// Whether `name` is fit for an id or a label, and so for a file or an image's tag.
pub(crate) fn is_name(name: &str) -> bool {
    (1..=64).contains(&name.len())
        && !name.starts_with(['.', '-'])
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

pub(crate) fn check_label(label: &str) -> Result<()> {
    if is_name(label) && !is_id(label) {
        return Ok(());
    }
    Err(Error::invalid(format!("{label:?} cannot be a label"))
        .with_hint("use 1 to 64 of A-Za-z0-9._- that do not start with . or - and are not in the form of an id"))
}
