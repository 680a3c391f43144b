//! The seccomp filter, and the report of what confinement really holds.

mod bpf;
pub mod probe;
pub mod root;
pub mod seccomp;
