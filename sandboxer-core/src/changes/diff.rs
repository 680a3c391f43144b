//! A diff, as callers get it.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use sandboxer_guest::error::Context;
use sandboxer_guest::tree::Mtime;
use sandboxer_guest::tree::bundle::Blob;
use serde::{Deserialize, Serialize};

use super::git::Refs;
use super::git::branches::Branch;
use super::git::patch::Patcher;
use super::version::{Known, Version};
use super::{RelPath, SyncTimes, to_path};
use crate::model::lossy;
use crate::state::{Ancestor, StateDir};
use crate::workspace::git::object::Format;
use crate::{Error, Result, SandboxId};

crate::model::words! {
    /// What happened to a path.
    ChangeKind {
        /// The base does not have it.
        Added,
        /// Its contents differ, or whether it is executable, or whether it is a link.
        Modified,
        /// Only the base has it.
        Deleted,
    }
}

/// A file or a link that differs from the base.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Change {
    /// Relative to the workspace. In JSON, bytes that are not UTF-8 are replaced.
    #[serde(serialize_with = "lossy::one")]
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    pub path: PathBuf,
    /// What happened to it.
    pub kind: ChangeKind,
}

/// How much the patch changes of one text file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LineCounts {
    /// Lines that it adds.
    pub added: u64,
    /// Lines that it removes.
    pub removed: u64,
}

/// The changes to a workspace as of one moment. It stays whole when the sandbox is gone.
///
/// The contents are in a file with no name, which goes with the last clone.
#[derive(Clone, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Diff {
    /// Sorted by path.
    pub changes: Vec<Change>,
    /// The branches that were made or moved. The patch does not hold their commits, and `apply` does.
    pub branches: Vec<Branch>,
    /// What was not compared (the first thousand): pipes, sockets and devices, what may not be read, and
    /// names that git refuses; then what git would ignore, with a `/` after a folder.
    #[serde(serialize_with = "lossy::all")]
    pub omitted: Vec<PathBuf>,
    /// The paths that an earlier apply wrote and that are as in the base again, as after a rollback. They are no
    /// changes, but the next apply takes them back.
    #[serde(serialize_with = "lossy::all")]
    pub reverted: Vec<PathBuf>,
    #[serde(skip)]
    pub(crate) held: Arc<Held>,
}

pub(crate) struct Held {
    pub bundle: File,
    pub contents: Contents,
    /// Holds the journal, and the program that writes to the host.
    pub state: StateDir,
}

/// The index of a diff's bundle.
#[derive(Serialize, Deserialize)]
pub(crate) struct Contents {
    /// Sorted by path.
    pub deltas: Vec<Delta>,
    /// The mode of each folder that not everyone may read.
    pub private_folders: BTreeMap<RelPath, u32>,
    pub commits: Vec<Commits>,
    pub omitted: Vec<RelPath>,
    pub reverted: Vec<RelPath>,
    /// A commit of the base, by which a clone of the source is known.
    pub base_commit: Option<String>,
    /// The `working-tree-encoding` of each delta that has one.
    pub encodings: BTreeMap<RelPath, String>,
    pub origin: Origin,
}

/// One path of a diff.
#[derive(Serialize, Deserialize)]
pub(crate) struct Delta {
    pub path: RelPath,
    pub old: Option<Blob>,
    pub new: Option<Blob>,
    /// The permission bits of the new file.
    pub mode: u32,
    /// When the new file was last changed inside.
    pub written: Option<Mtime>,
    /// An earlier path that is another name of the same file.
    pub same_as: Option<RelPath>,
    /// What was copied from the source, if that is not `old`.
    pub copied: Vec<Known>,
    /// `false` for a path that is here only so that an earlier apply can be taken back.
    pub is_change: bool,
}

/// The refs that have moved in one repository.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Commits {
    pub top: RelPath,
    pub refs: Refs,
    /// The files of its `objects` folder that the source lacks.
    pub objects: Vec<(String, Blob)>,
    /// The objects of git LFS that the source lacks, by id.
    pub lfs_objects: Vec<(String, Blob)>,
    /// Whether the repository was made for a subfolder, so that its commits belong in the enclosing one.
    pub is_of_subfolder: bool,
}

/// Where a diff comes from.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Origin {
    /// The sandbox, and then each that it descends from through a fork or a snapshot.
    pub lineage: Vec<SandboxId>,
    pub ancestors: Vec<Ancestor>,
    /// The repo that the first of them was created on.
    pub source: Option<PathBuf>,
    /// Whether it starts from a snapshot, and so is only a part of the work.
    pub is_partial: bool,
    /// The files and folders that it is narrowed to, if it is.
    pub paths: Vec<RelPath>,
    /// Those of the sandbox's base.
    pub synced: SyncTimes,
    /// The sandbox's name.
    pub name: Option<String>,
}

impl Origin {
    /// Whether the diff looks at `path`.
    pub fn covers(&self, path: &[u8]) -> bool {
        self.paths.is_empty() || self.paths.iter().any(|it| to_path(path).starts_with(to_path(it)))
    }
}

impl Diff {
    pub(super) fn new(bundle: File, contents: Contents, state: StateDir) -> Self {
        let change = |delta: &Delta| Change {
            path: to_path(&delta.path).into(),
            kind: match (delta.old, delta.new) {
                (None, _) => ChangeKind::Added,
                (_, None) => ChangeKind::Deleted,
                _ => ChangeKind::Modified,
            },
        };
        let changes = contents.deltas.iter().filter(|delta| delta.is_change).map(change).collect();
        let mut branches = Vec::new();
        for Commits { top, refs, .. } in &contents.commits {
            let repository = to_path(if top.is_empty() { b"." } else { top });
            branches.extend(refs.iter().map(|(name, commit)| Branch {
                name: name.clone(),
                commit: commit.clone(),
                repository: repository.into(),
            }));
        }
        let omitted = contents.omitted.iter().map(|path| to_path(path).into()).collect();
        let reverted = contents.reverted.iter().map(|path| to_path(path).into()).collect();
        Self {
            changes,
            branches,
            omitted,
            reverted,
            held: Arc::new(Held { bundle, contents, state }),
        }
    }

    /// The delta of each of the changes.
    pub(crate) fn deltas(&self) -> impl Iterator<Item = &Delta> {
        self.held.contents.deltas.iter().filter(|delta| delta.is_change)
    }

    pub(crate) fn delta(&self, path: &[u8]) -> Option<&Delta> {
        let deltas = &self.held.contents.deltas;
        deltas.binary_search_by(|delta| delta.path[..].cmp(path)).ok().map(|index| &deltas[index])
    }

    /// The version of one side of a delta.
    pub(crate) fn version_of(&self, blob: Option<Blob>) -> Result<Option<Version>> {
        let version = blob.map(|blob| Version::of(blob, &self.held.bundle));
        Ok(version.transpose().context(|| "cannot read the diff")?)
    }

    /// The patch, which `git apply` takes.
    pub fn patch(&self) -> Result<Vec<u8>> {
        let mut patch = Vec::new();
        self.write_patch(&mut patch)?;
        Ok(patch)
    }

    /// Writes the patch, in memory that does not grow with it. This blocks.
    pub fn write_patch(&self, mut to: impl Write) -> Result<()> {
        let written = self.deltas().try_for_each(|delta| self.patcher(delta).write(delta, &mut to));
        written.map_err(|error| {
            let kind = error.kind();
            Error::os("cannot write the patch", error).with_source(std::io::Error::from(kind))
        })
    }

    fn patcher(&self, delta: &Delta) -> Patcher<'_> {
        let Held { bundle, contents, .. } = &*self.held;
        Patcher {
            bundle,
            format: contents.base_commit.as_deref().map(Format::of).unwrap_or_default(),
            encoding: contents.encodings.get(&delta.path).map(String::as_str),
        }
    }

    /// One for each change, in their order: `None` for a binary file. This blocks.
    #[doc(hidden)]
    pub fn line_counts(&self) -> Result<Vec<Option<LineCounts>>> {
        let counts: std::io::Result<_> =
            self.deltas().map(|delta| self.patcher(delta).count(delta)).collect();
        Ok(counts.context(|| "cannot read the diff")?)
    }

    /// All that it holds, for a binding that has to move it to another process.
    #[cfg(feature = "embed")]
    #[doc(hidden)]
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.held.bundle.metadata()?.len() as usize];
        std::os::unix::fs::FileExt::read_exact_at(&self.held.bundle, &mut bytes, 0)?;
        Ok(bytes)
    }

    /// The reverse of `to_bytes`.
    #[cfg(feature = "embed")]
    #[doc(hidden)]
    pub fn from_bytes(bytes: &[u8], state_dir: Option<PathBuf>) -> Result<Self> {
        let mut bundle = tempfile::tempfile()?;
        bundle.write_all(bytes)?;
        let contents =
            sandboxer_guest::tree::bundle::index(&bundle).context(|| "cannot read the diff")?;
        Ok(Self::new(bundle, contents, StateDir::open(state_dir)?))
    }
}

impl fmt::Debug for Diff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Diff")
            .field("changes", &self.changes)
            .field("branches", &self.branches)
            .field("omitted", &self.omitted)
            .field("reverted", &self.reverted)
            .finish_non_exhaustive()
    }
}
