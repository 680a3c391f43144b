//! Running programs on this host, and what this host can do.

pub mod ids;
mod subprocess;
mod system;

pub(crate) use subprocess::{Tool, find_program, when_not_busy};
pub(crate) use system::{NOBODY, SYSTEM_PATHS, unprivileged_id};
