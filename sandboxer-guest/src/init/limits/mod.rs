//! Noticing when the workload runs out of disk, memory or processes.

mod disk;
pub mod memory;
pub mod monitor;
pub mod polled;
