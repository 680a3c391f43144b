//! A sandbox's methods.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use sandboxer_core::{
    Compare, Exec, Fork, ReadFile, Spawn, TakeSnapshot, Transfer, WriteFile, frames,
};

use crate::argument::{self, Any};
use crate::call::{Call, Link, deliver};
use crate::diff::Diff;
use crate::outcome::{Outcome, raise};
use crate::process::{Forward, Process};

#[pyclass(frozen, module = "sandboxer._native")]
pub struct Sandbox(pub sandboxer_core::Sandbox);

impl Sandbox {
    /// Gives Python a new sandbox and its warnings.
    pub async fn hand_over(
        sandbox: sandboxer_core::Sandbox,
        link: &Link,
    ) -> sandboxer_core::Result<Outcome> {
        let warnings = sandbox.status().await.map(|status| status.warnings).unwrap_or_default();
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

    /// This and `destroy` go on if Python gives up, so that neither is left half done.
    fn set_ttl(&self, py: Python, duration: Any) -> PyResult<Call> {
        let (sandbox, ttl) = (self.0.clone(), argument::duration("duration", &duration)?);
        Call::start(
            py,
            |_| async move { Ok(Outcome::record("Status", &sandbox.set_ttl(ttl).await?)) },
        )
    }

    fn destroy(&self, py: Python) -> PyResult<Call> {
        let sandbox = self.0.clone();
        Call::start(py, |_| async move { sandbox.destroy().await.map(Outcome::none) })
    }

    #[allow(clippy::too_many_arguments)]
    fn exec(
        &self,
        py: Python,
        argv: Any,
        cwd: Option<Any>,
        env: Option<Any>,
        stdin: Option<Any>,
        timeout: Option<Any>,
        max_output: Option<Any>,
        merge_stderr: bool,
        user: Option<String>,
        credential_routes: Any,
        streamed: (bool, bool),
    ) -> PyResult<Call> {
        let (sandbox, argv) = (self.0.clone(), argument::words("argv", &argv)?);
        let cwd = cwd.map(|cwd| argument::word("cwd", &cwd)).transpose()?;
        let env = env.as_ref().map(argument::variables).transpose()?;
        let stdin = stdin.map(|stdin| argument::data("stdin", &stdin)).transpose()?;
        let timeout = timeout.map(|timeout| argument::duration("timeout", &timeout)).transpose()?;
        let max_output = max_output.map(|size| argument::size("max_output", &size)).transpose()?;
        let routes = argument::words("credential_routes", &credential_routes)?;

        Call::start(py, |link| async move {
            let routes = routes.iter().map(|route| route.to_string_lossy());
            let mut exec = sandbox.exec(argv).merge_stderr(merge_stderr).credential_routes(routes);
            exec = cwd.into_iter().fold(exec, Exec::cwd);
            exec =
                env.into_iter().flatten().fold(exec, |exec, (name, value)| exec.env(name, value));
            exec = stdin.into_iter().fold(exec, Exec::stdin);
            exec = timeout.into_iter().fold(exec, Exec::timeout);
            exec = max_output.into_iter().fold(exec, Exec::max_output);
            exec = user.into_iter().fold(exec, Exec::user);
            for (stream, _) in [streamed.0, streamed.1].into_iter().enumerate().filter(|it| it.1) {
                exec = sandboxer_core::embed::chunks_to(exec, stream, &*link);
            }
            exec.cancel_on(link.cancelled()).await.map(Outcome::exec_result)
        })
    }

    #[allow(clippy::too_many_arguments)]
    fn spawn(
        &self,
        py: Python,
        argv: Any,
        cwd: Option<Any>,
        env: Option<Any>,
        timeout: Option<Any>,
        merge_stderr: bool,
        user: Option<String>,
        credential_routes: Any,
        pty: Option<[u16; 2]>,
    ) -> PyResult<Call> {
        let (sandbox, argv) = (self.0.clone(), argument::words("argv", &argv)?);
        let cwd = cwd.map(|cwd| argument::word("cwd", &cwd)).transpose()?;
        let env = env.as_ref().map(argument::variables).transpose()?;
        let timeout = timeout.map(|timeout| argument::duration("timeout", &timeout)).transpose()?;
        let routes = argument::words("credential_routes", &credential_routes)?;

        Call::start(py, |link| async move {
            let routes = routes.iter().map(|route| route.to_string_lossy());
            let mut spawn =
                sandbox.spawn(argv).merge_stderr(merge_stderr).credential_routes(routes);
            spawn = cwd.into_iter().fold(spawn, Spawn::cwd);
            spawn = env
                .into_iter()
                .flatten()
                .fold(spawn, |spawn, (name, value)| spawn.env(name, value));
            spawn = timeout.into_iter().fold(spawn, Spawn::timeout);
            spawn = user.into_iter().fold(spawn, Spawn::user);
            let process =
                pty.into_iter().fold(spawn, |spawn, [rows, cols]| spawn.pty(rows, cols)).await?;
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

    fn forward(
        &self,
        py: Python,
        port: u16,
        host_port: Option<u16>,
        shared: bool,
    ) -> PyResult<Call> {
        let sandbox = self.0.clone();
        Call::start(py, |link| async move {
            let forward =
                sandbox.forward(port).host_port(host_port.unwrap_or(0)).shared(shared).await?;
            deliver(&link, Outcome::of(Forward(forward.clone())), || forward.close()).await
        })
    }

    /// This and `revoke` go on if Python gives up.
    fn grant(&self, py: Python, member: String, sudo: bool) -> PyResult<Call> {
        let sandbox = self.0.clone();
        Call::start(py, |_| async move {
            Ok(Outcome::record("Member", &sandbox.grant(member).sudo(sudo).await?))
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

    fn read_file(
        &self,
        py: Python,
        path: Any,
        max_bytes: Option<Any>,
        user: Option<String>,
    ) -> PyResult<Call> {
        let path = argument::word("path", &path)?;
        let max_bytes = max_bytes.map(|size| argument::size("max_bytes", &size)).transpose()?;
        self.call(py, |sandbox| async move {
            let read = max_bytes.into_iter().fold(sandbox.read_file(path), ReadFile::max_bytes);
            user.into_iter().fold(read, ReadFile::user).await.map(Outcome::bytes)
        })
    }

    fn read_text(&self, py: Python, path: Any) -> PyResult<Call> {
        let path = argument::word("path", &path)?;
        self.call(py, |sandbox| async move { sandbox.read_text(path).await.map(Outcome::of) })
    }

    fn write_file(
        &self,
        py: Python,
        path: Any,
        data: Any,
        mode: Option<u32>,
        user: Option<String>,
    ) -> PyResult<Call> {
        let (path, data) = (argument::word("path", &path)?, argument::data("data", &data)?);
        self.call(py, |sandbox| async move {
            let write = mode.into_iter().fold(sandbox.write_file(path, data), WriteFile::mode);
            user.into_iter().fold(write, WriteFile::user).await.map(Outcome::none)
        })
    }

    fn remove(&self, py: Python, path: Any, recursive: bool) -> PyResult<Call> {
        let path = argument::word("path", &path)?;
        self.call(py, |sandbox| async move {
            sandbox.remove(path).recursive(recursive).await.map(Outcome::none)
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

    fn diff(&self, py: Python, since: Option<Any>, ignored: bool) -> PyResult<Call> {
        let since = since.as_ref().map(argument::snapshot).transpose()?;
        self.call(py, |sandbox| async move {
            since
                .into_iter()
                .fold(sandbox.diff().ignored(ignored), Compare::since)
                .await
                .map(Diff::outcome)
        })
    }

    fn snapshot(
        &self,
        py: Python,
        label: Option<String>,
        kind: Option<String>,
        replace: bool,
    ) -> PyResult<Call> {
        self.call(py, |sandbox| async move {
            let take =
                label.into_iter().fold(sandbox.snapshot().replace(replace), TakeSnapshot::label);
            let take = kind
                .map(|kind| kind.parse())
                .transpose()?
                .into_iter()
                .fold(take, TakeSnapshot::kind);
            Ok(Outcome::record("Snapshot", &take.await?))
        })
    }

    fn rollback(&self, py: Python, snapshot: Any) -> PyResult<Call> {
        let snapshot = argument::snapshot(&snapshot)?;
        self.call(py, |sandbox| async move {
            Ok(Outcome::record("Snapshot", &sandbox.rollback(snapshot).await?))
        })
    }

    fn fork(&self, py: Python, identity: Option<Any>, detach: bool) -> PyResult<Call> {
        let (sandbox, identity) =
            (self.0.clone(), identity.map(|it| argument::identity(Some(it))).transpose()?);
        Call::start(py, |link| async move {
            let fork = identity.into_iter().fold(sandbox.fork().detach(detach), Fork::identity);
            Self::hand_over(fork.cancel_on(link.cancelled()).await?, &link).await
        })
    }

    fn upload(&self, py: Python, host_path: Any, path: Any) -> PyResult<Call> {
        let (host_path, path) =
            (argument::host_path("host_path", &host_path)?, argument::word("path", &path)?);
        self.call(py, |sandbox| async move {
            Ok(Outcome::record("TransferReport", &sandbox.upload(host_path, path).await?))
        })
    }

    fn download(
        &self,
        py: Python,
        path: Any,
        host_path: Any,
        overwrite: bool,
        max_bytes: Option<Any>,
    ) -> PyResult<Call> {
        let (path, host_path) =
            (argument::word("path", &path)?, argument::host_path("host_path", &host_path)?);
        let max_bytes = max_bytes.map(|size| argument::size("max_bytes", &size)).transpose()?;
        self.call(py, |sandbox| async move {
            let download =
                max_bytes.into_iter().fold(sandbox.download(path, host_path), Transfer::max_bytes);
            Ok(Outcome::record("TransferReport", &download.overwrite(overwrite).await?))
        })
    }
}
