//! The guest: the one program that runs in every sandbox, and the protocol that it speaks.
//!
//! This crate is a part of `sandboxer-core` and makes no promise of a stable API.
//!
//! - [`wire`] and [`tree`] are used by both ends of a connection.
//! - [`launch`] is what the host asks of the launcher.
//! - [`program`] is the guest itself, which `build.rs` links statically and `embedded` carries.

#[cfg(not(standalone))]
pub mod embedded;
pub mod launch;
pub mod program;
#[allow(unsafe_code)]
mod sys;
pub mod tree;
pub mod wire;
