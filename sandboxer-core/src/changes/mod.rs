//! What changed in a workspace.
//!
//! The base is kept on the host, and the host does the comparing: a guest only lists folders and
//! reads files. So a diff needs no git inside, and nothing done inside can move its base.

mod base85;
mod baseline;
mod compare;
mod diff;
pub(crate) mod git_index;
mod patch;
mod rules;
#[cfg(test)]
mod tests;
mod view;
mod walk;

pub(crate) use baseline::{Base, Baseline};
pub(crate) use compare::compare;
pub use diff::{Change, ChangeKind, Diff, LineCounts};
pub(crate) use view::Place;

/// The most contents that a base or a diff may hold.
const MAX_BYTES: u64 = 16 << 30;

/// Relative to the workspace, with `/` between its names.
type RelPath = Vec<u8>;

fn to_path(path: &[u8]) -> &std::path::Path {
    <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(path).as_ref()
}
