//! A sandbox's methods.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use sandboxer_core::embed::{WithOptions, warnings};
use sandboxer_core::frames;
use sandboxer_core::options::{DiffOptions, ForkOptions, Seconds};

use crate::argument::{self, Any};
use crate::call::{Call, Link, deliver, run_streamed};
use crate::diff::Diff;
use crate::options::{self, Keywords};
use crate::outcome::{Outcome, raise};
use crate::process::{Forward, Process};
use crate::shell::Shell;

#[pyclass(frozen, module = "sandboxer._native")]
pub struct Sandbox(pub sandboxer_core::Sandbox);

impl Sandbox {
    /// Gives Python a new sandbox and its warnings.
    pub async fn hand_over(
        sandbox: sandboxer_core::Sandbox,
        link: &Link,
    ) -> sandboxer_core::Result<Outcome> {
        let warnings = warnings(&sandbox);
        let handle = Self(sandbox.clone());
        link.finish(Ok(Outcome::new(|py| (handle, warnings).into_py_any(py))));
        // Python may give up at the very moment at which the sandbox is ready.
        if !link.is_taken().await {
            sandbox.destroy().await?;
        }
        Ok(Outcome::none(()))
    }

    fn call<F>(&self, py: Python, work: impl FnOnce(sandboxer_core::Sandbox) -> F) -> PyResult<Call>
    where
        F: Future<Output = sandboxer_core::Result<Outcome>> + Send + 'static,
    {
        Call::run(py, work(self.0.clone()))
    }
}

#[pymethods]
impl Sandbox {
    #[getter]
    fn id(&self) -> &str {
        self.0.id().as_str()
    }

    fn status(&self, py: Python) -> PyResult<Call> {
        self.call(
            py,
            |sandbox| async move { Ok(Outcome::record("Status", &sandbox.status().await?)) },
        )
    }

    /// This, `set_network`, `stop`, `resume` and `destroy` go on if Python gives up, so that none is left half done.
    fn set_ttl(&self, py: Python, duration: Any) -> PyResult<Call> {
        let sandbox = self.0.clone();
        let Seconds(ttl) = options::one("duration", duration)?;
        Call::start(
            py,
            |_| async move { Ok(Outcome::record("Status", &sandbox.set_ttl(ttl).await?)) },
        )
    }

    #[pyo3(signature = (**options))]
    fn set_network(&self, py: Python, options: Option<&Keywords>) -> PyResult<Call> {
        let sandbox = self.0.clone();
        let options = options::parse(py, options)?;
        Call::start(py, |_| async move {
            Ok(Outcome::record("Status", &sandbox.set_network().with_options(options).await?))
        })
    }

    fn stop(&self, py: Python) -> PyResult<Call> {
        let sandbox = self.0.clone();
        Call::start(py, |_| async move { Ok(Outcome::record("Status", &sandbox.stop().await?)) })
    }

    #[pyo3(signature = (**options))]
    fn resume(&self, py: Python, options: Option<&Keywords>) -> PyResult<Call> {
        let sandbox = self.0.clone();
        let options = options::parse(py, options)?;
        Call::start(py, |_| async move {
            Ok(Outcome::record("Status", &sandbox.resume().with_options(options).await?))
        })
    }

    fn detach(&self, py: Python) -> PyResult<Call> {
        self.call(
            py,
            |sandbox| async move { Ok(Outcome::record("Status", &sandbox.detach().await?)) },
        )
    }

    fn destroy(&self, py: Python) -> PyResult<Call> {
        let sandbox = self.0.clone();
        Call::start(py, |_| async move { sandbox.destroy().await.map(Outcome::none) })
    }

    #[pyo3(signature = (argv, stdin, streamed, **options))]
    fn exec(
        &self,
        py: Python,
        argv: Any,
        stdin: Option<Any>,
        streamed: [bool; 2],
        options: Option<&Keywords>,
    ) -> PyResult<Call> {
        let sandbox = self.0.clone();
        let argv = argument::argv(&argv)?;
        let stdin = stdin.map(|stdin| argument::data("stdin", &stdin)).transpose()?;
        let options = options::parse(py, options)?;
        Call::start(py, |link| async move {
            let mut exec = sandbox.exec(argv).with_options(options);
            if let Some(stdin) = stdin {
                exec = exec.stdin(stdin);
            }
            run_streamed(exec, streamed, &link).await
        })
    }

    #[pyo3(signature = (argv, **options))]
    fn shell(&self, py: Python, argv: Any, options: Option<&Keywords>) -> PyResult<Call> {
        let argv = argument::argv(&argv)?;
        let options = options::parse(py, options)?;
        self.call(py, |sandbox| async move {
            sandbox.shell(argv).with_options(options).await.map(Shell).map(Outcome::of)
        })
    }

    #[pyo3(signature = (argv, **options))]
    fn spawn(&self, py: Python, argv: Any, options: Option<&Keywords>) -> PyResult<Call> {
        let sandbox = self.0.clone();
        let argv = argument::argv(&argv)?;
        let options = options::parse(py, options)?;
        Call::start(py, |link| async move {
            let process = sandbox.spawn(argv).with_options(options).await?;
            link.finish(Ok(Outcome::of(Process(process.clone()))));
            if !link.is_taken().await {
                process.kill(9).await?;
            }
            Ok(Outcome::none(()))
        })
    }

    fn processes(&self, py: Python) -> PyResult<Call> {
        self.call(py, |sandbox| async move {
            Ok(Outcome::of(sandbox.processes().await?.into_iter().map(Process).collect::<Vec<_>>()))
        })
    }

    fn process(&self, py: Python, process_id: String) -> PyResult<Call> {
        self.call(py, |sandbox| async move {
            sandbox.process(process_id).await.map(Process).map(Outcome::of)
        })
    }

    #[pyo3(signature = (port, **options))]
    fn forward(&self, py: Python, port: u16, options: Option<&Keywords>) -> PyResult<Call> {
        let sandbox = self.0.clone();
        let options = options::parse(py, options)?;
        Call::start(py, |link| async move {
            let forward = sandbox.forward(port).with_options(options).await?;
            deliver(&link, Outcome::of(Forward(forward.clone())), || forward.close()).await
        })
    }

    /// This and `revoke` go on if Python gives up.
    #[pyo3(signature = (member, **options))]
    fn grant(&self, py: Python, member: String, options: Option<&Keywords>) -> PyResult<Call> {
        let sandbox = self.0.clone();
        let options = options::parse(py, options)?;
        Call::start(py, |_| async move {
            Ok(Outcome::record("Member", &sandbox.grant(member).with_options(options).await?))
        })
    }

    fn revoke(&self, py: Python, member: String) -> PyResult<Call> {
        let sandbox = self.0.clone();
        Call::start(py, |_| async move { sandbox.revoke(member).await.map(Outcome::none) })
    }

    fn members(&self, py: Python) -> PyResult<Call> {
        self.call(
            py,
            |sandbox| async move { Ok(Outcome::record("Member", &sandbox.members().await?)) },
        )
    }

    fn as_member(&self, py: Python, member: String) -> PyResult<Self> {
        self.0.as_member(member).map(Self).map_err(|error| raise(py, &error))
    }

    fn status_frame(&self, py: Python, rows: u16, cols: u16) -> PyResult<Call> {
        self.call(py, |sandbox| async move {
            frames::status(&sandbox, rows, cols).await.map(Outcome::of)
        })
    }

    fn acl_frame(&self, py: Python) -> PyResult<Call> {
        self.call(py, |sandbox| async move { frames::acl(&sandbox).await.map(Outcome::of) })
    }

    #[pyo3(signature = (path, **options))]
    fn read_file(&self, py: Python, path: Any, options: Option<&Keywords>) -> PyResult<Call> {
        let path = argument::word("path", &path)?;
        let options = options::parse(py, options)?;
        self.call(py, |sandbox| async move {
            sandbox.read_file(path).with_options(options).await.map(Outcome::bytes)
        })
    }

    fn read_text(&self, py: Python, path: Any) -> PyResult<Call> {
        let path = argument::word("path", &path)?;
        self.call(py, |sandbox| async move { sandbox.read_text(path).await.map(Outcome::of) })
    }

    #[pyo3(signature = (path, data, **options))]
    fn write_file(
        &self,
        py: Python,
        path: Any,
        data: Any,
        options: Option<&Keywords>,
    ) -> PyResult<Call> {
        let path = argument::word("path", &path)?;
        let data = argument::data("data", &data)?;
        let options = options::parse(py, options)?;
        self.call(py, |sandbox| async move {
            sandbox.write_file(path, data).with_options(options).await.map(Outcome::none)
        })
    }

    #[pyo3(signature = (path, **options))]
    fn remove(&self, py: Python, path: Any, options: Option<&Keywords>) -> PyResult<Call> {
        let path = argument::word("path", &path)?;
        let options = options::parse(py, options)?;
        self.call(py, |sandbox| async move {
            sandbox.remove(path).with_options(options).await.map(Outcome::none)
        })
    }

    fn list_dir(&self, py: Python, path: Any) -> PyResult<Call> {
        let path = argument::word("path", &path)?;
        self.call(py, |sandbox| async move {
            Ok(Outcome::file_infos(sandbox.list_dir(path).await?, true))
        })
    }

    fn stat(&self, py: Python, path: Any) -> PyResult<Call> {
        let path = argument::word("path", &path)?;
        self.call(py, |sandbox| async move {
            Ok(Outcome::file_infos(vec![sandbox.stat(path).await?], false))
        })
    }

    #[pyo3(signature = (since, **options))]
    fn diff(&self, py: Python, since: Option<Any>, options: Option<&Keywords>) -> PyResult<Call> {
        let since = since.as_ref().map(argument::snapshot).transpose()?;
        let options = DiffOptions { since, ..options::parse(py, options)? };
        self.call(py, |sandbox| async move {
            sandbox.diff().with_options(options).await.map(Diff::outcome)
        })
    }

    #[pyo3(signature = (**options))]
    fn sync(&self, py: Python, options: Option<&Keywords>) -> PyResult<Call> {
        let options = options::parse(py, options)?;
        self.call(py, |sandbox| async move {
            Ok(Outcome::record("SyncReport", &sandbox.sync().with_options(options).await?))
        })
    }

    fn fetch(&self, py: Python, folder: Option<Any>) -> PyResult<Call> {
        let folder = folder.map(|folder| argument::host_path("dir", &folder)).transpose()?;
        self.call(py, |sandbox| async move {
            let mut fetch = sandbox.fetch();
            if let Some(folder) = folder {
                fetch = fetch.to(folder);
            }
            Ok(Outcome::record("ApplyReport", &fetch.await?))
        })
    }

    #[pyo3(signature = (**options))]
    fn snapshot(&self, py: Python, options: Option<&Keywords>) -> PyResult<Call> {
        let options = options::parse(py, options)?;
        self.call(py, |sandbox| async move {
            Ok(Outcome::record("Snapshot", &sandbox.snapshot().with_options(options).await?))
        })
    }

    fn rollback(&self, py: Python, snapshot: Any) -> PyResult<Call> {
        let snapshot = argument::snapshot(&snapshot)?;
        self.call(py, |sandbox| async move {
            Ok(Outcome::record("Snapshot", &sandbox.rollback(snapshot).await?))
        })
    }

    fn commit(&self, py: Python, name: String) -> PyResult<Call> {
        self.call(py, |sandbox| async move {
            Ok(Outcome::record("Image", &sandbox.commit(name).await?))
        })
    }

    fn rollback_to_start(&self, py: Python) -> PyResult<Call> {
        self.call(py, |sandbox| async move {
            Ok(Outcome::record("Snapshot", &sandbox.rollback_to_start().await?))
        })
    }

    #[pyo3(signature = (identity, **options))]
    fn fork(
        &self,
        py: Python,
        identity: Option<Any>,
        options: Option<&Keywords>,
    ) -> PyResult<Call> {
        let sandbox = self.0.clone();
        let identity = identity.map(argument::identity).transpose()?;
        let options = ForkOptions { identity, ..options::parse(py, options)? };
        Call::start(py, |link| async move {
            let fork = sandbox.fork().with_options(options);
            Self::hand_over(fork.cancel_on(link.cancelled()).await?, &link).await
        })
    }

    #[pyo3(signature = (host_path, path, **options))]
    fn upload(
        &self,
        py: Python,
        host_path: Any,
        path: Any,
        options: Option<&Keywords>,
    ) -> PyResult<Call> {
        let options = options::parse(py, options)?;
        let host_path = argument::host_path("host_path", &host_path)?;
        let path = argument::word("path", &path)?;
        self.call(py, |sandbox| async move {
            Ok(Outcome::record(
                "TransferReport",
                &sandbox.upload(host_path, path).with_options(options).await?,
            ))
        })
    }

    #[pyo3(signature = (path, host_path, **options))]
    fn download(
        &self,
        py: Python,
        path: Any,
        host_path: Any,
        options: Option<&Keywords>,
    ) -> PyResult<Call> {
        let path = argument::word("path", &path)?;
        let host_path = argument::host_path("host_path", &host_path)?;
        let options = options::parse(py, options)?;
        self.call(py, |sandbox| async move {
            let download = sandbox.download(path, host_path).with_options(options);
            Ok(Outcome::record("TransferReport", &download.await?))
        })
    }
}
