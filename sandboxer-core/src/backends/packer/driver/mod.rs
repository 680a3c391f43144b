//! A machine under QEMU, or one that already runs, and the way to log in to it.

pub mod build;
pub mod existing;
pub mod login;
pub mod qemu;
