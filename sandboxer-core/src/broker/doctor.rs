//! Trying each backend for real.

use serde::Serialize;

use super::Broker;
use crate::backend::{Backend, Capability};
use crate::{Error, Identity, Result};

/// Whether a backend works on this host.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Diagnosis {
    /// Its name.
    pub backend: String,
    /// Whether a sandbox was created, ran a command and was destroyed.
    pub ok: bool,
    /// If not: the cause, and the fix.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Error>,
    /// What it can do where it works.
    pub capabilities: Vec<Capability>,
}

impl Broker {
    /// Creates a sandbox on each backend, runs `true` in it, and removes it without a trace.
    #[tracing::instrument(skip_all)]
    pub async fn doctor(&self) -> Vec<Diagnosis> {
        let mut diagnoses = Vec::new();
        for backend in &self.0.backends {
            let error = self.try_out(backend.as_ref()).await.err();
            let (backend, capabilities) = (backend.name().into(), backend.capabilities().into());
            diagnoses.push(Diagnosis { backend, ok: error.is_none(), error, capabilities });
        }
        diagnoses
    }

    async fn try_out(&self, backend: &dyn Backend) -> Result<()> {
        let create =
            self.create().backend(backend.name()).identity(Identity::new("doctor", "doctor"));
        let sandbox = create.allow_unisolated(true).await?;
        let ran = match backend.capabilities().contains(&Capability::OwnerExec) {
            true => sandbox.exec(["true"]).await.and_then(|result| result.check().map(drop)),
            false => Ok(()),
        };
        let folder = self.folder(sandbox.id())?;
        self.erase(&folder, &folder.lock().await?, Some(&folder.read()?)).await.and(ran)
    }
}
