//! The parts that the built-in backends share.

pub mod container;
pub mod dockerfile;
pub mod image;
pub mod launcher;
pub mod process;
pub mod remote;
pub mod vm;

use super::Capability::{self, *};

/// What a backend can do that runs an image, and can close its network.
pub const IMAGE_BACKEND: &[Capability] = &[
    Isolation,
    OwnerExec,
    Images,
    Accounts,
    Limits,
    NoNetwork,
    Gateway,
    SetupNetwork,
    Reopen,
    Resume,
    PrivateFolders,
    WorkspaceDir,
];
