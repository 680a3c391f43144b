//! Filling a workspace from its source, and moving trees in and out.

mod advice;
mod source;
mod transfer;

pub(crate) use advice::{View, advise, foreign_git_dir, git_dir};
pub(crate) use source::{Selection, excludes, resolve, resolve_within};
pub use transfer::blocking;
pub(crate) use transfer::{MAX_ENTRIES, blocking_until, bounded, copy, observer, relayed, upload};
