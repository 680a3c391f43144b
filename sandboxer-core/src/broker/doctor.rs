//! Trying each backend for real.

use serde::Serialize;
use serde_json::json;

use super::{Broker, Create};
use crate::backend::{Backend, Capability};
use crate::lifecycle::Manager;
use crate::profile::{Override, Profile};
use crate::{Error, Identity, Result};

/// Whether a backend works on this host.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Diagnosis {
    /// Its name.
    pub backend: String,
    /// Whether it ran a program.
    pub ok: bool,
    /// If not: the cause, and the fix.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Error>,
    /// What will not work on it here, each with its fix.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// What it can do where it works.
    pub capabilities: Vec<Capability>,
}

/// An examination, from [`Broker::doctor`]. Await it.
#[must_use = "nothing happens until it is awaited"]
pub struct Doctor<'a> {
    manager: &'a Manager,
    backend: Option<String>,
}

impl Broker {
    /// Tries each backend with the default profile, and leaves no trace. It downloads nothing.
    pub fn doctor(&self) -> Doctor<'_> {
        Doctor { manager: &self.manager, backend: None }
    }
}

impl Doctor<'_> {
    /// Tries only this backend.
    pub fn backend(self, name: impl Into<String>) -> Self {
        Self { backend: Some(name.into()), ..self }
    }

    #[tracing::instrument(name = "doctor", skip_all)]
    async fn send(self) -> Result<Vec<Diagnosis>> {
        let only = self.backend.iter().map(|name| Override::Tables(json!({ "backend": name })));
        let profile = self.manager.load_profile(None, only.collect())?;
        let is_wanted = |name: &str| self.backend.is_none() || profile.backend == name;
        let mut diagnoses = Vec::new();
        for backend in self.manager.backends().iter().filter(|backend| is_wanted(backend.name())) {
            let error = self.try_out(backend.as_ref(), &profile).await.err();
            let capabilities = backend.capabilities().into();
            let no_range = crate::host::ids::range()
                .err()
                .filter(|_| backend.name() == "namespace" && error.is_none());
            let lack = match crate::host::ids::emulated() {
                Ok(_) => {
                    "an image's users will be emulated, which is slower and rules out debuggers"
                }
                Err(_) => "an image will have only one user",
            };
            let warnings = Vec::from_iter(no_range.map(|cause| {
                format!("{lack}: {cause}; fix: {}", cause.hint().unwrap_or_default())
            }));
            let backend = backend.name().into();
            diagnoses.push(Diagnosis {
                backend,
                ok: error.is_none(),
                error,
                warnings,
                capabilities,
            });
        }
        Ok(diagnoses)
    }

    async fn try_out(&self, backend: &dyn Backend, profile: &Profile) -> Result<()> {
        let manager = self.manager;
        let can = |capability| backend.capabilities().contains(&capability);
        if can(Capability::Images) {
            backend.plan(profile).await?;
            return backend.examine(manager.state(), profile).await;
        }
        let create = Create::new(Some(manager.clone()))
            .backend(backend.name())
            .identity(Identity::new("doctor", "doctor"));
        let sandbox = create.allow_unisolated(true).await?;
        let mut ran = Ok(());
        if can(Capability::OwnerExec) {
            ran = sandbox.exec(["true"]).await.and_then(|result| result.check().map(drop));
        }
        let folder = manager.folder(sandbox.id())?;
        let lock = folder.lock().await?;
        manager.erase(&folder, &lock, Some(&folder.read()?)).await?;
        ran
    }
}

crate::task::awaitable!(Doctor => Vec<Diagnosis>);
