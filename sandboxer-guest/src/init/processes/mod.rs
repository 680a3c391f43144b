//! The workload's processes: finding, reaping, pausing and killing them.

pub mod clock;
pub mod marks;
pub mod pause;
pub mod process_tree;
pub mod procfs;
pub mod reaper;
