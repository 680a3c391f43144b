//! What a backend reports.

use std::path::PathBuf;

use jiff::Timestamp;
use serde_json::Value;

use super::{ImageCommand, Transport};
use crate::Enforced;
use crate::state::ProcessStamp;

/// What [`Backend::create`](super::Backend::create) made.
#[derive(Default)]
#[non_exhaustive]
pub struct Created {
    /// Stored, and given back as [`SandboxContext::handle`](super::SandboxContext::handle).
    pub handle: Value,
    /// Replaces the plan's `workdir`, where that depends on what was made.
    pub workdir: Option<PathBuf>,
    /// What the image says to run, if anything. It is stored, for `command = "image"`.
    pub image_command: Option<ImageCommand>,
    /// The workspace as a folder of this host, if it is one. The broker then copies the source straight
    /// into it, for its owner, and not through the guest.
    pub host_workspace: Option<PathBuf>,
    /// What the caller should know.
    pub warnings: Vec<String>,
}

/// The guest that [`Backend::start`](super::Backend::start) started.
#[derive(Default)]
#[non_exhaustive]
pub struct Started {
    /// The first connection, if starting the guest gave one. Otherwise the broker connects.
    pub transport: Option<Transport>,
    /// What really holds.
    pub enforced: Enforced,
    /// Replaces the stored handle, unless it is null.
    pub handle: Value,
    /// With [`Ids::Range`](super::Ids::Range): the workload's account if the profile names none.
    pub image_user: Option<String>,
    /// Whether its loopback is this host's own.
    pub shares_loopback: bool,
    /// The guest, if it has a network namespace of its own on this machine.
    pub(crate) local_guest: Option<ProcessStamp>,
    /// What the caller should know.
    pub warnings: Vec<String>,
}

/// A guest of which nothing is known but its connection.
impl From<Transport> for Started {
    fn from(transport: Transport) -> Self {
        Self { transport: Some(transport), ..Self::default() }
    }
}

/// What [`Backend::inspect`](super::Backend::inspect) found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Condition {
    /// It runs, or nothing says otherwise.
    Running,
    /// Its guest has ended.
    #[non_exhaustive]
    Ended {
        /// One word, such as `expired`, `creator_exited` or `host_restarted`.
        reason: String,
        /// When, if that is known.
        at: Option<Timestamp>,
    },
}

impl Condition {
    /// See [`Condition::Ended`].
    pub fn ended(reason: impl Into<String>, at: Option<Timestamp>) -> Self {
        Self::Ended { reason: reason.into(), at }
    }
}

/// What [`Backend::sweep`](super::Backend::sweep) has found.
#[derive(Default)]
pub struct Swept {
    /// Each sandbox that has no record, and how its removal went.
    pub strays: Vec<(crate::SandboxId, crate::Result<()>)>,
    /// Why it could not look in a place where it has made sandboxes.
    pub unchecked: Vec<crate::Error>,
}
