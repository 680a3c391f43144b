//! What a backend is told of a sandbox.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};
use std::{fs, io};

use sandboxer_guest::error::Context;
use sandboxer_guest::tree::Tally;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::OnceCell;

use super::kit::remote::Runner;
use crate::model::Listener;
use crate::profile::{NetworkMode, Profile, WorkspaceMode};
use crate::snapshot::SnapshotStorage;
use crate::state::{self, Folder, Plan, ProcessStamp, Record, StateDir};
use crate::workspace::Selection;
use crate::{Error, ErrorCode, Result, SandboxId};

/// How many of the files that a copy left out a warning names.
const NAMED_OMISSIONS: usize = 5;

/// One sandbox, as its backend sees it.
pub struct SandboxContext {
    pub(crate) listener: Listener,
    pub(crate) copy: PendingCopy,
    pub(crate) snapshot: Option<SnapshotStorage>,
    /// Whether it starts from a snapshot of any kind.
    pub(crate) is_restored: bool,
    pub(crate) network: NetworkMode,
    pub(crate) handle: serde_json::Value,
    pub(crate) image_user: Option<String>,
    /// The process that a new guest must end with, if that is not the one that starts it.
    pub(crate) creator: Option<ProcessStamp>,
    /// The connection to the sandbox's machine, which the calls with this context share.
    pub(crate) runner: OnceCell<Runner>,
    state: StateDir,
    lower_layer: Option<PathBuf>,
    folder: Folder,
    profile: Profile,
    pub(crate) plan: Plan,
    source: Option<PathBuf>,
    has_been_ready: bool,
}

/// What is to be copied into a new workspace. The broker does that afterwards, unless the backend
/// needs the files sooner and takes them.
#[derive(Default)]
pub(crate) struct PendingCopy {
    files: Mutex<Option<Selection>>,
    tally: OnceLock<Tally>,
}

impl PendingCopy {
    pub fn new(files: Option<Selection>) -> Self {
        Self { files: files.into(), tally: OnceLock::new() }
    }

    pub fn is_pending(&self) -> bool {
        self.files.lock().is_ok_and(|files| files.is_some())
    }

    pub fn take(&self) -> Option<Selection> {
        self.files.lock().ok()?.take()
    }

    pub fn delivered(&self, copied: Result<Tally>) -> Result<()> {
        let tally = copied.map_err(|error| match error.code() {
            ErrorCode::PermissionDenied | ErrorCode::NoSpace | ErrorCode::TooLarge => {
                error.with_hint("leave out what the sandbox does not need with workspace.exclude")
            }
            _ => error,
        })?;
        let _ = self.tally.set(tally);
        Ok(())
    }

    /// A warning that names what the copy left out, if anything.
    pub fn warning(&self) -> Option<String> {
        let omitted = &self.tally.get().filter(|tally| !tally.omitted.is_empty())?.omitted;
        let named = &omitted[..omitted.len().min(NAMED_OMISSIONS)];
        let more = if omitted.len() > named.len() { " and more" } else { "" };
        Some(format!("pipes, sockets and devices are not copied: {named:?}{more}"))
    }
}

impl SandboxContext {
    pub(crate) fn new(state: &StateDir, record: &Record) -> Self {
        let is_layered = record.profile.workspace.mode == WorkspaceMode::Layered;
        let lower_key = record.storage.as_ref().filter(|_| is_layered);
        Self {
            listener: Listener::default(),
            copy: PendingCopy::default(),
            snapshot: None,
            is_restored: false,
            network: record.profile.network.mode,
            handle: record.handle.clone(),
            image_user: record.image_user.clone(),
            creator: None,
            runner: OnceCell::new(),
            state: state.clone(),
            lower_layer: lower_key.map(|key| SnapshotStorage::tree_of(state, key)),
            folder: state.folder(record.id.clone()),
            profile: record.profile.clone(),
            plan: record.plan.clone(),
            source: record.source.clone(),
            has_been_ready: record.ready_at.is_some(),
        }
    }

    /// The sandbox's id.
    pub fn id(&self) -> &SandboxId {
        self.folder.id()
    }

    /// A private folder on this host, which lasts until `gc`. The name `changes`, and those that
    /// start with `record.` and `audit.`, are taken.
    pub fn dir(&self) -> &Path {
        self.folder.path()
    }

    /// The sandbox's profile.
    pub fn profile(&self) -> &Profile {
        &self.profile
    }

    /// What [`Backend::plan`](super::Backend::plan) made of that profile.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Whether its create has finished. A start for work is then on the files that it has.
    pub fn has_been_ready(&self) -> bool {
        self.has_been_ready
    }

    /// In a create: the snapshot of the backend's own kind that the sandbox is to start from.
    pub fn snapshot(&self) -> Option<&SnapshotStorage> {
        self.snapshot.as_ref()
    }

    /// The repo that it was created on, as an absolute path with no links.
    pub fn source(&self) -> Option<&Path> {
        self.source.as_deref()
    }

    /// The frozen folder of this host that a layered workspace lies over. It must not be written.
    pub fn lower_layer(&self) -> Option<&Path> {
        self.lower_layer.as_deref()
    }

    /// The network that it is to have now: that of `setup` at first, then the profile's `mode`.
    pub fn network(&self) -> NetworkMode {
        self.network
    }

    /// The latest handle that `create` or `start` gave, if there is one and it is a `T`.
    pub fn handle<T: DeserializeOwned>(&self) -> Option<T> {
        T::deserialize(&self.handle).ok()
    }

    /// Stores JSON in the sandbox's folder, for what has to be known before there is a handle. The
    /// record's version covers it.
    pub(crate) fn write_note(&self, name: &str, note: &impl Serialize) -> Result<()> {
        let path = self.dir().join(name);
        let json = serde_json::json!(note).to_string();
        let written = state::replace_file(&path, json.as_bytes(), state::Durability::Synced);
        Ok(written.context(|| format!("cannot write {path:?}"))?)
    }

    pub(crate) fn read_note<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let path = self.dir().join(name);
        let damaged =
            |error| Error::new(ErrorCode::StateCorrupt, format!("{path:?} is damaged: {error}"));
        match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            json => serde_json::from_slice(&json.context(|| format!("cannot read {path:?}"))?)
                .map_err(damaged),
        }
    }

    /// The state directory that it belongs to.
    pub fn state_dir(&self) -> &StateDir {
        &self.state
    }
}
