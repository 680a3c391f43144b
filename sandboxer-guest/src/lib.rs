//! The guest: the one program that runs in every sandbox, and the protocol that it speaks.
//!
//! This crate is a part of `sandboxer-core` and makes no promise of a stable API.
//!
//! The host uses [`cgroup`], [`wire`], [`tree`] and [`plan`] too. The rest is the `program`, which
//! `build.rs` links statically and `embedded` carries. It runs as `init` in a sandbox, or as one of
//! the `helpers` beside one; `role` holds what those share.

// The host's build leaves the program out, which is most of this crate. Tests and lints have all of it.
#![cfg_attr(not(any(standalone, test, clippy)), allow(dead_code, unused_imports))]

#[cfg(any(standalone, test, clippy))]
mod bpf;
pub mod cgroup;
#[cfg(not(standalone))]
pub mod embedded;
pub mod error;
#[cfg(any(standalone, test, clippy))]
mod helpers;
#[cfg(any(standalone, test, clippy))]
mod init;
pub mod layer;
pub mod owner;
pub mod plan;
#[cfg(any(standalone, test, clippy))]
pub mod program;
#[cfg(any(standalone, test, clippy))]
mod role;
#[allow(unsafe_code)]
mod sys;
#[cfg(all(any(standalone, test, clippy), target_arch = "x86_64"))]
mod tracer;
pub mod tree;
pub mod wire;
