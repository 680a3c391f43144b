//! A machine under QEMU, or one that already runs, and the way to log in to it.

pub mod build;
mod disks;
pub mod existing;
mod firmware;
mod login;
pub mod qemu;
