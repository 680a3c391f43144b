//! What a backend is told of a sandbox.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use crate::profile::{NetworkMode, Profile};
use crate::state::{Folder, Record, StateDir};
use crate::{Result, SandboxId};

/// One sandbox, as its backend sees it.
pub struct Site {
    pub(crate) state: StateDir,
    folder: Folder,
    profile: Profile,
    source: Option<PathBuf>,
    handle: serde_json::Value,
    network: NetworkMode,
}

impl Site {
    pub(crate) fn new(state: &StateDir, record: &Record) -> Self {
        Self {
            state: state.clone(),
            folder: state.folder(record.id.clone()),
            profile: record.profile.clone(),
            source: record.source.clone(),
            handle: record.handle.clone(),
            network: record.profile.network.mode,
        }
    }

    pub(crate) fn with_network(self, network: NetworkMode) -> Self {
        Self { network, ..self }
    }

    /// The sandbox's id.
    pub fn id(&self) -> &SandboxId {
        self.folder.id()
    }

    /// A private folder on this host, which lasts until `gc`. The names that start with `record.`
    /// and `audit.` are taken.
    pub fn dir(&self) -> &Path {
        self.folder.path()
    }

    /// The sandbox's profile.
    pub fn profile(&self) -> &Profile {
        &self.profile
    }

    /// The repo that it was created on, as an absolute path with no links.
    pub fn source(&self) -> Option<&Path> {
        self.source.as_deref()
    }

    /// The network that it is to have now: that of `setup` at first, then the profile's `mode`.
    pub fn network(&self) -> NetworkMode {
        self.network
    }

    /// [`Provisioned::handle`](super::Provisioned::handle), if provisioning got as far as giving one.
    pub fn handle<T: DeserializeOwned>(&self) -> Option<T> {
        T::deserialize(&self.handle).ok()
    }

    /// The guest's executable, to be started inside: the one that `SANDBOXER_GUEST` names, for a
    /// machine of another architecture, or else the one that is built into this library.
    pub fn guest_program(&self) -> Result<PathBuf> {
        match std::env::var_os("SANDBOXER_GUEST").filter(|path| !path.is_empty()) {
            Some(path) => Ok(std::path::absolute(path)?),
            None => self.state.guest(),
        }
    }
}
