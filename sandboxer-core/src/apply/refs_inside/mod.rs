//! Changing the repositories of a workspace, with the git that is inside: a sync brings the source's commits,
//! and a rollback to the start returns to the base's refs.

mod branches;
mod git;
mod incoming;
mod reset;

pub(crate) use incoming::Incoming;
pub(crate) use reset::RefsReset;
