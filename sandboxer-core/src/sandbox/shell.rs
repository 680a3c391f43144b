//! A kept shell.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use sandboxer_guest::wire::{Item, Message, Request, Stream};

use super::command::{Command, setters};
use super::{Exec, Sandbox};
use crate::connection::{IDLE_TIMEOUT, within};
use crate::model::options::ExecOptions;
use crate::{ErrorCode, ExecResult, Result};

/// A shell to start, from [`Sandbox::shell`]. Await it.
#[must_use = "nothing runs until it is awaited"]
pub struct OpenShell<'a> {
    sandbox: &'a Sandbox,
    argv: Vec<OsString>,
    pub(crate) options: ExecOptions,
}

/// A shell that keeps its folder, variables and functions from one [`run`](Self::run) to the next.
///
/// It ends, with what still runs under it, when it is closed or its last clone is dropped.
#[derive(Clone)]
pub struct Shell(Arc<Shared>);

struct Shared {
    sandbox: Sandbox,
    id: u64,
    /// What each run is audited with, and has unless it says otherwise.
    options: ExecOptions,
    life: Stream,
}

impl Sandbox {
    /// Starts a POSIX shell, such as `["bash"]` or `["sh"]`, to run commands in. It takes no exec slot.
    ///
    /// ```
    /// # async fn example(sandbox: sandboxer_core::Sandbox) -> sandboxer_core::Result<()> {
    /// let shell = sandbox.shell(["bash"]).await?;
    /// shell.run("cd /tmp && export A=1").await?;
    /// assert_eq!(shell.run("echo $PWD $A").await?.stdout_text(), "/tmp 1\n");
    /// # Ok(()) }
    /// ```
    pub fn shell(&self, argv: impl IntoIterator<Item = impl AsRef<OsStr>>) -> OpenShell<'_> {
        let argv = argv.into_iter().map(|arg| arg.as_ref().to_owned()).collect();
        OpenShell { sandbox: self, argv, options: ExecOptions::default() }
    }
}

impl OpenShell<'_> {
    setters!();

    #[tracing::instrument(name = "shell", skip_all, fields(sandbox = %self.sandbox.id()))]
    async fn send(self) -> Result<Shell> {
        let Self { sandbox, argv, options } = self;
        let for_runs = ExecOptions { cwd: None, env: Vec::new(), ..options.clone() };
        let command = Command { argv, options };
        let pending = sandbox.0.folder.begin(command.describe(sandbox.entry("shell")))?;
        let opened = async {
            let record = sandbox.admit().await?;
            sandbox.may_name(&record, command.options.user.as_deref())?;
            let exec = command.approve(&record, true)?.exec;
            let life = sandbox.channel(&record).await?.request(Request::Shell(exec))?;
            let answer =
                sandbox.explained(within(record.profile.max_ttl, life.recv()).await).await?;
            let Item::Message(Message::Shell(id)) = answer else {
                return Err(Stream::out_of_turn().into());
            };
            Ok(Shell(Arc::new(Shared { sandbox: sandbox.clone(), id, options: for_runs, life })))
        };
        pending.end(opened.await.map_err(|error: crate::Error| match error.code() {
            ErrorCode::Busy => {
                error.with_hint("close one, or raise exec.max_background in the profile")
            }
            _ => error,
        }))
    }
}

crate::task::awaitable!(OpenShell => Shell);

impl Shell {
    /// Runs the text of a command, or of several. Its stdin is `/dev/null`, and runs wait for each other.
    ///
    /// A timeout or a cancel ends the command with all that it started, and leaves the shell. After a command that
    /// ends the shell, as `exit` does, each run fails with `process_not_found`.
    pub fn run(&self, command: impl AsRef<OsStr>) -> Run<'_> {
        let mut exec = self.0.sandbox.exec([command]);
        (exec.shell, exec.options) = (Some(self.0.id), self.0.options.clone());
        Run(exec)
    }

    /// Ends the shell and what still runs under it, and waits until they are gone. It can be repeated.
    pub async fn close(&self) {
        self.0.life.interrupt();
        // Whatever comes, or fails to, the shell is over.
        let _ = within(IDLE_TIMEOUT, self.0.life.recv()).await;
    }
}

impl fmt::Debug for Shell {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Shell").field(self.0.sandbox.id()).finish()
    }
}

/// A command for a shell, from [`Shell::run`]. Await it.
#[must_use = "nothing runs until it is awaited"]
pub struct Run<'a>(pub(crate) Exec<'a>);

impl<'a> Run<'a> {
    /// See [`Exec::timeout`].
    pub fn timeout(self, timeout: Duration) -> Self {
        Self(self.0.timeout(timeout))
    }

    /// See [`Exec::max_output`].
    pub fn max_output(self, bytes: u64) -> Self {
        Self(self.0.max_output(bytes))
    }

    /// See [`Exec::merge_stderr`].
    pub fn merge_stderr(self, merge: bool) -> Self {
        Self(self.0.merge_stderr(merge))
    }

    /// See [`Exec::on_stdout`].
    pub fn on_stdout(self, callback: impl FnMut(&[u8]) -> io::Result<()> + Send + 'a) -> Self {
        Self(self.0.on_stdout(callback))
    }

    /// See [`Exec::on_stderr`].
    pub fn on_stderr(self, callback: impl FnMut(&[u8]) -> io::Result<()> + Send + 'a) -> Self {
        Self(self.0.on_stderr(callback))
    }

    /// See [`Exec::cancel_on`].
    pub fn cancel_on(self, signal: impl Future<Output = ()> + Send + 'a) -> Self {
        Self(self.0.cancel_on(signal))
    }

    async fn send(self) -> Result<ExecResult> {
        self.0.await
    }
}

crate::task::awaitable!(Run => ExecResult);
