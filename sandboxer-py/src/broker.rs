//! The broker's methods.

use std::path::PathBuf;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyString;
use sandboxer_core::cancellable;
use sandboxer_core::embed::WithOptions;
use sandboxer_core::options::{CreateOptions, UpOptions};

use crate::argument::{self, Any};
use crate::call::Call;
use crate::group::Group;
use crate::options::{self, Keywords};
use crate::outcome::{Outcome, raise};
use crate::sandbox::Sandbox;

#[pyclass(frozen, module = "sandboxer._native")]
pub struct Broker(sandboxer_core::Broker);

#[pyclass(module = "sandboxer._native")]
pub struct AuditEntries(sandboxer_core::AuditEntries);

#[pymethods]
impl AuditEntries {
    fn __iter__(this: PyRef<Self>) -> PyRef<Self> {
        this
    }

    fn __next__(&mut self, py: Python) -> PyResult<Option<Py<PyAny>>> {
        let entry = self.0.next().transpose().map_err(|error| raise(py, &error))?;
        entry.map(|entry| Outcome::record("AuditEntry", &entry).into_object(py)).transpose()
    }
}

impl Broker {
    fn call<F>(&self, py: Python, work: impl FnOnce(sandboxer_core::Broker) -> F) -> PyResult<Call>
    where
        F: Future<Output = sandboxer_core::Result<Outcome>> + Send + 'static,
    {
        // An operator's call is never left half done, so it goes on if Python gives up.
        Call::start(py, |_| work(self.0.clone()))
    }
}

/// A `Path` is a path even if it looks like a name.
fn profile_reference(profile: Any) -> PyResult<PathBuf> {
    match profile.is_instance_of::<PyString>() {
        true => argument::reference("profile", &profile),
        false => argument::host_path("profile", &profile),
    }
}

fn tables(json: &str) -> PyResult<serde_json::Value> {
    serde_json::from_str(json).map_err(|error| PyValueError::new_err(error.to_string()))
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
    #[pyo3(signature = (profile, repo, snapshot, overrides, identity, **options))]
    fn create(
        &self,
        py: Python,
        profile: Option<Any>,
        repo: Option<Any>,
        snapshot: Option<Any>,
        overrides: Option<&str>,
        identity: Option<Any>,
        options: Option<&Keywords>,
    ) -> PyResult<Call> {
        let create = self.0.create().with_options(CreateOptions {
            profile: profile.map(profile_reference).transpose()?,
            repo: repo.map(|repo| argument::host_path("repo", &repo)).transpose()?,
            snapshot: snapshot.as_ref().map(argument::snapshot).transpose()?,
            overrides: overrides.map(tables).transpose()?,
            identity: identity.map(argument::identity).transpose()?,
            ..options::parse(py, options)?
        });

        Call::start(py, |link| async move {
            Sandbox::hand_over(create.cancel_on(link.cancelled()).await?, &link).await
        })
    }

    #[allow(clippy::too_many_arguments)]
    #[pyo3(signature = (files, project_dir, profile, overrides, identity, **options))]
    fn up(
        &self,
        py: Python,
        files: Vec<Any>,
        project_dir: Option<Any>,
        profile: Option<Any>,
        overrides: Option<&str>,
        identity: Option<Any>,
        options: Option<&Keywords>,
    ) -> PyResult<Call> {
        let files = files
            .iter()
            .map(|file| argument::host_path("files", file))
            .collect::<PyResult<Vec<_>>>()?;
        let options = UpOptions {
            project_dir: project_dir
                .map(|dir| argument::host_path("project_dir", &dir))
                .transpose()?,
            profile: profile.map(profile_reference).transpose()?,
            overrides: overrides.map(tables).transpose()?,
            identity: identity.map(argument::identity).transpose()?,
            ..options::parse(py, options)?
        };
        let broker = self.0.clone();
        Call::start(py, |link| async move {
            let up = broker.up(files).with_options(options);
            Group::hand_over(cancellable(up, link.cancelled()).await?, &link).await
        })
    }

    fn attach_group(&self, py: Python, group_id: &str, identity: Option<Any>) -> PyResult<Group> {
        let identity = identity.map(argument::identity).transpose()?.unwrap_or_default();
        self.0.attach_group(group_id, identity).map(Group).map_err(|error| raise(py, &error))
    }

    fn attach(&self, py: Python, sandbox_id: &str, identity: Option<Any>) -> PyResult<Sandbox> {
        let identity = identity.map(argument::identity).transpose()?.unwrap_or_default();
        self.0.attach(sandbox_id, identity).map(Sandbox).map_err(|error| raise(py, &error))
    }

    #[pyo3(signature = (**options))]
    fn list(&self, py: Python, options: Option<&Keywords>) -> PyResult<Call> {
        let options = options::parse(py, options)?;
        self.call(py, |broker| async move {
            Ok(Outcome::record("Status", &broker.list().with_options(options).await?))
        })
    }

    fn get(&self, py: Python, sandbox_id: String) -> PyResult<Call> {
        self.call(py, |broker| async move {
            Ok(Outcome::record("Status", &broker.get(sandbox_id).await?))
        })
    }

    fn stop(&self, py: Python, sandbox_id: String) -> PyResult<Call> {
        self.call(py, |broker| async move {
            Ok(Outcome::record("Status", &broker.stop(sandbox_id).await?))
        })
    }

    fn destroy(&self, py: Python, sandbox_id: String) -> PyResult<Call> {
        self.call(py, |broker| async move { broker.destroy(sandbox_id).await.map(Outcome::none) })
    }

    #[pyo3(signature = (sandbox_id, **options))]
    fn audit(&self, py: Python, sandbox_id: String, options: Option<&Keywords>) -> PyResult<Call> {
        let options = options::parse(py, options)?;
        self.call(py, |broker| async move {
            let entries = broker.audit(sandbox_id).with_options(options).entries().await?;
            Ok(Outcome::of(AuditEntries(entries)))
        })
    }

    fn snapshots(&self, py: Python) -> PyResult<Call> {
        self.call(py, |broker| async move {
            Ok(Outcome::record("Snapshot", &broker.snapshots().await?))
        })
    }

    #[pyo3(signature = (snapshot, path, **options))]
    fn export_snapshot(
        &self,
        py: Python,
        snapshot: Any,
        path: Any,
        options: Option<&Keywords>,
    ) -> PyResult<Call> {
        let broker = self.0.clone();
        let snapshot = argument::snapshot(&snapshot)?;
        let path = argument::host_path("path", &path)?;
        let options = options::parse(py, options)?;
        Call::run(py, async move {
            let export = broker.export_snapshot(snapshot, path).with_options(options);
            Ok(Outcome::record("Snapshot", &export.await?))
        })
    }

    #[pyo3(signature = (path, **options))]
    fn import_snapshot(&self, py: Python, path: Any, options: Option<&Keywords>) -> PyResult<Call> {
        let broker = self.0.clone();
        let path = argument::host_path("path", &path)?;
        let options = options::parse(py, options)?;
        Call::run(py, async move {
            let import = broker.import_snapshot(path).with_options(options);
            Ok(Outcome::record("Snapshot", &import.await?))
        })
    }

    fn delete_snapshot(&self, py: Python, snapshot: Any) -> PyResult<Call> {
        let snapshot = argument::snapshot(&snapshot)?;
        self.call(
            py,
            |broker| async move { broker.delete_snapshot(snapshot).await.map(Outcome::none) },
        )
    }

    fn profile(&self, py: Python, reference: Any) -> PyResult<Call> {
        let reference = argument::reference("profile", &reference)?;
        self.call(py, |broker| async move {
            Ok(Outcome::of(serde_json::json!(broker.profile(reference)?).to_string()))
        })
    }

    fn images(&self, py: Python) -> PyResult<Call> {
        self.call(py, |broker| async move { Ok(Outcome::record("Image", &broker.images().await?)) })
    }

    #[pyo3(signature = (name, **options))]
    fn pull_image(&self, py: Python, name: String, options: Option<&Keywords>) -> PyResult<Call> {
        let broker = self.0.clone();
        let options = options::parse(py, options)?;
        Call::run(py, async move {
            Ok(Outcome::record("Image", &broker.pull_image(name).with_options(options).await?))
        })
    }

    #[pyo3(signature = (context, **options))]
    fn build_image(&self, py: Python, context: Any, options: Option<&Keywords>) -> PyResult<Call> {
        let broker = self.0.clone();
        let context = argument::host_path("context", &context)?;
        let options = options::parse(py, options)?;
        Call::run(py, async move {
            Ok(Outcome::record("Image", &broker.build_image(context).with_options(options).await?))
        })
    }

    #[pyo3(signature = (path, **options))]
    fn import_image(&self, py: Python, path: Any, options: Option<&Keywords>) -> PyResult<Call> {
        let broker = self.0.clone();
        // It may also be a reference, such as `oci:DIR:TAG`.
        let written = argument::reference("path", &path)?;
        let path = if written.exists() { argument::host_path("path", &path)? } else { written };
        let options = options::parse(py, options)?;
        Call::run(py, async move {
            Ok(Outcome::record("Image", &broker.import_image(path).with_options(options).await?))
        })
    }

    #[pyo3(signature = (name, path, **options))]
    fn export_image(
        &self,
        py: Python,
        name: String,
        path: Any,
        options: Option<&Keywords>,
    ) -> PyResult<Call> {
        let broker = self.0.clone();
        let path = argument::host_path("path", &path)?;
        let options = options::parse(py, options)?;
        Call::run(py, async move {
            Ok(Outcome::record(
                "Image",
                &broker.export_image(name, path).with_options(options).await?,
            ))
        })
    }

    fn delete_image(&self, py: Python, name: String) -> PyResult<Call> {
        self.call(py, |broker| async move { broker.delete_image(name).await.map(Outcome::none) })
    }

    #[pyo3(signature = (**options))]
    fn prune_images(&self, py: Python, options: Option<&Keywords>) -> PyResult<Call> {
        let options = options::parse(py, options)?;
        self.call(py, |broker| async move {
            Ok(Outcome::record("Image", &broker.prune_images().with_options(options).await?))
        })
    }

    #[pyo3(signature = (**options))]
    fn doctor(&self, py: Python, options: Option<&Keywords>) -> PyResult<Call> {
        let options = options::parse(py, options)?;
        self.call(py, |broker| async move {
            Ok(Outcome::record("Diagnosis", &broker.doctor().with_options(options).await?))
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

    #[pyo3(signature = (**options))]
    fn gc(&self, py: Python, options: Option<&Keywords>) -> PyResult<Call> {
        let options = options::parse(py, options)?;
        self.call(py, |broker| async move {
            Ok(Outcome::record("GcReport", &broker.gc().with_options(options).await?))
        })
    }
}
