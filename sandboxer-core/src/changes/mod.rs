//! What changed in a workspace.
//!
//! The base is kept on the host, and the host does the comparing: a guest only lists folders and
//! reads files. So a diff needs no git inside, and nothing done inside can move its base.

mod adopt;
mod base_contents;
mod baseline;
mod compare;
mod diff;
mod draft;
mod git;
mod left_out;
mod node;
mod synced;
#[cfg(test)]
mod tests;
mod version;
mod view;

pub(crate) use adopt::Adoption;
pub(crate) use baseline::Baseline;
pub(crate) use compare::{Scope, compare};
pub use diff::{Change, ChangeKind, Diff, LineCounts};
pub(crate) use diff::{Commits, Contents, Delta, Origin};
pub use git::branches::Branch;
pub(crate) use git::branches::{git_dir_in, is_nested, is_stash_or_work_tree, refs_on_host};
pub(crate) use git::repository::Outer;
pub(crate) use git::{Refs, marks};
pub(crate) use synced::{SyncTimes, sync_times, synced_path};
pub(crate) use version::{Known, Version, Versioner};
pub(crate) use view::{Fetched, Place, View};

/// The most contents that a base or a diff may hold.
const MAX_BYTES: u64 = 16 << 30;

/// Relative to the workspace, with `/` between its names.
pub(crate) type RelPath = Vec<u8>;

pub(crate) fn to_path(path: &[u8]) -> &std::path::Path {
    <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(path).as_ref()
}

/// A time, as those of files are kept.
pub(crate) fn to_mtime(at: jiff::Timestamp) -> sandboxer_guest::tree::Mtime {
    sandboxer_guest::tree::Mtime { seconds: at.as_second(), nanos: at.subsec_nanosecond() as u32 }
}
