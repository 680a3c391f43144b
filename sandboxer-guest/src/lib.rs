//! The guest: the one program that runs in every sandbox, and the protocol that it speaks.
//!
//! This crate is a part of `sandboxer-core` and makes no promise of a stable API.
//!
//! The host uses [`cgroup`], [`wire`], [`tree`] and [`plan`] too. The rest is the [`program`], which
//! `build.rs` links statically and `embedded` carries. It runs as `init` in a sandbox, or as one of
//! the `helpers` beside one; `role` holds what those share.

mod bpf;
pub mod cgroup;
#[cfg(not(standalone))]
pub mod embedded;
pub mod error;
mod helpers;
mod init;
pub mod layer;
pub mod owner;
pub mod plan;
pub mod program;
mod role;
#[allow(unsafe_code)]
mod sys;
#[cfg(target_arch = "x86_64")]
mod tracer;
pub mod tree;
pub mod wire;
