//! The workload's files: calls on one path, whole folders, and who owns them.

pub mod calls;
pub mod folders;
pub mod ownership;
pub mod pending;

/// As many links as Linux follows in one path.
const MAX_LINKS: usize = 40;
