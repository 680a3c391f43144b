//! The guest: the one program that runs in every sandbox, and the protocol that it speaks.
//!
//! This crate is a part of `sandboxer-core` and makes no promise of a stable API.
//!
//! - [`wire`], [`tree`], [`tunnel`] and [`cgroup`] are used by both ends of a connection.
//! - [`launch`], [`subprocess`], [`egress`], [`plan`] and [`bundle`] are what the host asks of the roles that run
//!   beside it, and [`remote`] of those on another machine.
//! - [`program`] is the guest itself, which `build.rs` links statically and `embedded` carries.

pub mod cgroup;
#[cfg(not(standalone))]
pub mod embedded;
pub mod error;
pub mod plan;
pub mod program;
#[allow(unsafe_code)]
mod sys;
pub mod tree;

pub mod wire;
