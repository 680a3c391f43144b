//! The guest: the one program that runs in every sandbox, and the protocol that it speaks.
//!
//! This crate is a part of `sandboxer-core` and makes no promise of a stable API.
//!
//! - [`wire`], [`tree`], [`tunnel`] and [`cgroup`] are used by both ends of a connection.
//! - [`launch`], [`errand`], [`egress`], [`plan`] and [`bundle`] are what the host asks of the roles that run
//!   beside it, and [`remote`] of those on another machine.
//! - [`program`] is the guest itself, which `build.rs` links statically and `embedded` carries.

pub mod bundle;
pub mod cgroup;
pub mod egress;
#[cfg(not(standalone))]
pub mod embedded;
pub mod errand;
pub mod launch;
pub mod plan;
pub mod program;
pub mod remote;
#[allow(unsafe_code)]
mod sys;
pub mod tree;
pub mod tunnel;
pub mod wire;
