//! The seccomp filter, and the report of what confinement really holds.

#[cfg(target_arch = "x86_64")]
mod i386;
pub mod probe;
pub mod root;
pub mod seccomp;
