//! The life of each sandbox and snapshot in a state directory: started, observed, restarted and destroyed.
//!
//! Nothing here checks who is asking. That is the work of the handles, in `sandbox` and `broker`.

mod command;
mod destroy;
mod group;
mod names;
mod network;
mod observe;
mod relocated;
mod restart;
mod snapshots;
mod start;
mod stop;

use std::path::Path;
use std::sync::Arc;

pub(crate) use names::check_name;
pub(crate) use restart::{Restart, finish_rollback};
pub(crate) use snapshots::{Naming, goes_with, note_temporary};
pub(crate) use start::Guest;
pub(crate) use stop::Resumption;

use crate::backend::{Backend, SandboxContext};
use crate::image::Store;
use crate::profile::{Override, Profile};
use crate::state::{Folder, Record, StateDir};
use crate::{Error, ErrorCode, Result};

/// A state directory, and the backends that act on its sandboxes.
#[derive(Clone)]
pub(crate) struct Manager(Arc<Shared>);

struct Shared {
    state: StateDir,
    backends: Vec<Arc<dyn Backend>>,
}

impl Manager {
    pub fn new(state: StateDir, backends: Vec<Arc<dyn Backend>>) -> Self {
        Self(Arc::new(Shared { state, backends }))
    }

    pub fn backends(&self) -> &[Arc<dyn Backend>] {
        &self.0.backends
    }

    pub fn backend_names(&self) -> Vec<&str> {
        self.0.backends.iter().map(|backend| backend.name()).collect()
    }

    pub fn state(&self) -> &StateDir {
        &self.0.state
    }

    pub fn folder(&self, sandbox_id: impl AsRef<str>) -> Result<Folder> {
        Ok(self.state().folder(sandbox_id.as_ref().parse()?))
    }

    pub fn backend(&self, name: &str) -> Result<&dyn Backend> {
        let found = self.0.backends.iter().find(|backend| backend.name() == name);
        found.map(Arc::as_ref).ok_or_else(|| {
            Error::new(
                ErrorCode::BackendUnavailable,
                format!("this program has no backend {name:?}"),
            )
            .with_hint("use the program that created the sandbox")
        })
    }

    /// The backend of that name, in the form that it takes for `profile`.
    pub fn backend_with(&self, name: &str, profile: &Profile) -> Result<&dyn Backend> {
        let backend = self.backend(name)?;
        Ok(backend.with_image().filter(|_| profile.image.is_some()).unwrap_or(backend))
    }

    /// The backend of a sandbox.
    pub fn backend_for(&self, record: &Record) -> Result<&dyn Backend> {
        self.backend_with(&record.backend, &record.profile)
    }

    pub fn images(&self) -> Store {
        Store(self.state().clone())
    }

    pub fn context(&self, record: &Record) -> SandboxContext {
        SandboxContext::new(self.state(), record)
    }

    pub fn load_profile(
        &self,
        reference: Option<&Path>,
        overrides: Vec<Override>,
    ) -> Result<Profile> {
        Profile::load(reference, overrides, &self.backend_names())
    }
}
