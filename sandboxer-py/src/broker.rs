//! The broker's methods.

use std::path::PathBuf;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use sandboxer_core::{Create, Doctor, Import, State};

use crate::argument::{self, Any};
use crate::call::Call;
use crate::outcome::{Outcome, raise};
use crate::sandbox::Sandbox;

#[pyclass(frozen, module = "sandboxer._native")]
pub struct Broker(sandboxer_core::Broker);

impl Broker {
    fn call<F>(&self, py: Python, work: impl FnOnce(sandboxer_core::Broker) -> F) -> PyResult<Call>
    where
        F: Future<Output = sandboxer_core::Result<Outcome>> + Send + 'static,
    {
        // An operator's call is never left half done, so it goes on if Python gives up.
        Call::start(py, |_| work(self.0.clone()))
    }
}

#[pymethods]
impl Broker {
    #[new]
    fn new(py: Python, state_dir: Option<Any>) -> PyResult<Self> {
        let mut builder = sandboxer_core::Broker::builder();
        if let Some(path) = state_dir {
            builder = builder.state_dir(argument::host_path("state_dir", &path)?);
        }
        builder.build().map(Self).map_err(|error| raise(py, &error))
    }

    #[getter]
    fn state_dir(&self) -> PathBuf {
        self.0.state_dir().into()
    }

    #[allow(clippy::too_many_arguments)]
    fn create(
        &self,
        py: Python,
        profile: Option<Any>,
        repo: Option<Any>,
        snapshot: Option<Any>,
        backend: Option<String>,
        image: Option<String>,
        ttl: Option<Any>,
        overrides: Option<&str>,
        identity: Option<Any>,
        detach: bool,
        allow_unisolated: bool,
    ) -> PyResult<Call> {
        let mut create = self
            .0
            .create()
            .identity(argument::identity(identity)?)
            .detach(detach)
            .allow_unisolated(allow_unisolated);
        if let Some(profile) = profile {
            // A `Path` is a path even if it looks like a name.
            let is_text = profile.is_instance_of::<pyo3::types::PyString>();
            create =
                create.profile(if is_text { argument::reference } else { argument::host_path }(
                    "profile", &profile,
                )?);
        }
        if let Some(repo) = repo {
            create = create.repo(argument::host_path("repo", &repo)?);
        }
        create = snapshot
            .as_ref()
            .map(argument::snapshot)
            .transpose()?
            .into_iter()
            .fold(create, Create::snapshot);
        if let Some(json) = overrides {
            create = create.overrides(
                serde_json::from_str(json)
                    .map_err(|error| PyValueError::new_err(error.to_string()))?,
            );
        }
        if let Some(ttl) = ttl {
            create = create.ttl(argument::duration("ttl", &ttl)?);
        }
        create = backend.into_iter().fold(create, Create::backend);
        create = image.into_iter().fold(create, Create::image);

        Call::start(py, |link| async move {
            Sandbox::hand_over(create.cancel_on(link.cancelled()).await?, &link).await
        })
    }

    fn attach(&self, py: Python, sandbox_id: &str, identity: Option<Any>) -> PyResult<Sandbox> {
        self.0
            .attach(sandbox_id, argument::identity(identity)?)
            .map(Sandbox)
            .map_err(|error| raise(py, &error))
    }

    fn list(&self, py: Python, state: Option<String>, project: Option<String>) -> PyResult<Call> {
        self.call(py, |broker| async move {
            let state = state.map(|state| state.parse::<State>()).transpose()?;
            let list = state.into_iter().fold(broker.list(), |list, state| list.state(state));
            Ok(Outcome::record(
                "Status",
                &project.into_iter().fold(list, |list, project| list.project(project)).await?,
            ))
        })
    }

    fn get(&self, py: Python, sandbox_id: String) -> PyResult<Call> {
        self.call(py, |broker| async move {
            Ok(Outcome::record("Status", &broker.get(sandbox_id).await?))
        })
    }

    fn destroy(&self, py: Python, sandbox_id: String) -> PyResult<Call> {
        self.call(py, |broker| async move { broker.destroy(sandbox_id).await.map(Outcome::none) })
    }

    fn audit(&self, py: Python, sandbox_id: String) -> PyResult<Call> {
        self.call(py, |broker| async move {
            Ok(Outcome::record("AuditEntry", &broker.audit(sandbox_id).await?))
        })
    }

    fn snapshots(&self, py: Python) -> PyResult<Call> {
        self.call(py, |broker| async move {
            Ok(Outcome::record("Snapshot", &broker.snapshots().await?))
        })
    }

    fn export_snapshot(
        &self,
        py: Python,
        snapshot: Any,
        path: Any,
        with_secrets: bool,
    ) -> PyResult<Call> {
        let (broker, snapshot, path) =
            (self.0.clone(), argument::snapshot(&snapshot)?, argument::host_path("path", &path)?);
        Call::run(py, async move {
            let export = broker.export_snapshot(snapshot, path).with_secrets(with_secrets);
            Ok(Outcome::record("Snapshot", &export.await?))
        })
    }

    fn import_snapshot(
        &self,
        py: Python,
        path: Any,
        label: Option<String>,
        project: Option<String>,
        replace: bool,
        max_bytes: Option<Any>,
    ) -> PyResult<Call> {
        let (broker, path) = (self.0.clone(), argument::host_path("path", &path)?);
        let max_bytes = max_bytes.map(|size| argument::size("max_bytes", &size)).transpose()?;
        Call::run(py, async move {
            let import = label
                .into_iter()
                .fold(broker.import_snapshot(path).replace(replace), Import::label);
            let import = project.into_iter().fold(import, Import::project);
            Ok(Outcome::record(
                "Snapshot",
                &max_bytes.into_iter().fold(import, Import::max_bytes).await?,
            ))
        })
    }

    fn delete_snapshot(&self, py: Python, snapshot: Any) -> PyResult<Call> {
        let snapshot = argument::snapshot(&snapshot)?;
        self.call(
            py,
            |broker| async move { broker.delete_snapshot(snapshot).await.map(Outcome::none) },
        )
    }

    fn doctor(&self, py: Python, backend: Option<String>) -> PyResult<Call> {
        self.call(py, |broker| async move {
            Ok(Outcome::record(
                "Diagnosis",
                &backend.into_iter().fold(broker.doctor(), Doctor::backend).await?,
            ))
        })
    }

    fn undo(&self, py: Python, folder: Any) -> PyResult<Call> {
        let broker = self.0.clone();
        let folder = argument::host_path("dir", &folder)?;
        Call::run(
            py,
            async move { Ok(Outcome::record("ApplyReport", &broker.undo(folder).await?)) },
        )
    }

    fn gc(&self, py: Python, older_than: Option<Any>, dry_run: bool, all: bool) -> PyResult<Call> {
        let older_than =
            older_than.map(|age| argument::duration("older_than", &age)).transpose()?;
        self.call(py, |broker| async move {
            let gc = older_than
                .into_iter()
                .fold(broker.gc().dry_run(dry_run).all(all), |gc, age| gc.older_than(age));
            Ok(Outcome::record("GcReport", &gc.await?))
        })
    }
}
