//! Running a command.

use std::ffi::{OsStr, OsString};
use std::future::ready;
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use tokio::io::{AsyncRead, AsyncWrite};

use super::Sandbox;
use super::command::{Command, setters};
use crate::backend::kit::process::toolchains;
use crate::connection::Channel;
use crate::connection::exec::{self, Ends, Input, Sink};
use crate::model::options::ExecOptions;
use crate::network::gateway;
use crate::state::{Folder, Record};
use crate::{AuditEntry, Error, ErrorCode, ExecResult, Result};

/// A command to run, from [`Sandbox::exec`]. Await it.
#[must_use = "nothing runs until it is awaited"]
pub struct Exec<'a> {
    sandbox: &'a Sandbox,
    argv: Vec<OsString>,
    pub(crate) options: ExecOptions,
    ends: Ends<'a>,
    /// The kept shell that is to run it. `argv` is then its text.
    pub(super) shell: Option<u64>,
}

impl Sandbox {
    /// Runs a program with these exact arguments. No shell is involved unless `argv` names one.
    ///
    /// The exec ends when that process has exited and its output has ended or fallen quiet; children
    /// that it leaves in the background go on. A timeout, a cancel, or dropping the future ends it
    /// with all that it started: by `SIGTERM`, and two seconds later by `SIGKILL`.
    ///
    /// ```
    /// # async fn example(sandbox: sandboxer_core::Sandbox) -> sandboxer_core::Result<()> {
    /// let result = sandbox
    ///     .exec(["make", "test"])
    ///     .env("CI", "1")
    ///     .timeout(std::time::Duration::from_secs(120))
    ///     .on_stdout(|bytes| std::io::Write::write_all(&mut std::io::stdout(), bytes))
    ///     .await?;
    /// println!("{} after {:?}", result.outcome, result.duration);
    /// # Ok(()) }
    /// ```
    pub fn exec(&self, argv: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Exec<'_> {
        let argv = argv.into_iter().map(|arg| arg.as_ref().to_owned()).collect();
        Exec {
            sandbox: self,
            argv,
            options: ExecOptions::default(),
            ends: Ends::default(),
            shell: None,
        }
    }
}

impl<'a> Exec<'a> {
    setters!();

    /// Gives the command these bytes as stdin, which is otherwise `/dev/null`.
    pub fn stdin(mut self, bytes: impl Into<Vec<u8>>) -> Self {
        self.ends.stdin = Some(Input::Bytes(bytes.into().into()));
        self
    }

    /// Streams the command's stdin from `reader`. The exec does not wait for the reader's end.
    pub fn stdin_from(mut self, reader: impl AsyncRead + Send + 'a) -> Self {
        self.ends.stdin = Some(Input::Reader(Box::pin(reader)));
        self
    }

    /// Kills the command once it has run this long, pauses not counted. The default is the profile's.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options.timeout = Some(timeout);
        self
    }

    /// Keeps this many bytes of each stream, up to 1 GiB. What is streamed is never capped.
    /// With this, a cut does not fail [`ExecResult::check`].
    pub fn max_output(mut self, bytes: u64) -> Self {
        self.options.max_output = Some(bytes);
        self
    }

    /// Calls `callback` with stdout as it comes. An error cancels the command.
    ///
    /// The callback runs in the awaiting task. For a reader that may block, use
    /// [`stdout_to`](Self::stdout_to).
    pub fn on_stdout(mut self, callback: impl FnMut(&[u8]) -> io::Result<()> + Send + 'a) -> Self {
        self.ends.sinks[0] = Some(Sink::Callback(Box::new(callback)));
        self
    }

    /// Calls `callback` with stderr as it comes. See [`on_stdout`](Self::on_stdout).
    pub fn on_stderr(mut self, callback: impl FnMut(&[u8]) -> io::Result<()> + Send + 'a) -> Self {
        self.ends.sinks[1] = Some(Sink::Callback(Box::new(callback)));
        self
    }

    /// Writes stdout to `writer` as it comes. A slow writer slows only this command, whose timeout
    /// still fires. An error cancels it.
    pub fn stdout_to(mut self, writer: impl AsyncWrite + Send + 'a) -> Self {
        self.ends.sinks[0] = Some(Sink::Writer(Box::pin(writer)));
        self
    }

    /// Writes stderr to `writer` as it comes. See [`stdout_to`](Self::stdout_to).
    pub fn stderr_to(mut self, writer: impl AsyncWrite + Send + 'a) -> Self {
        self.ends.sinks[1] = Some(Sink::Writer(Box::pin(writer)));
        self
    }

    /// Kills the command when `signal` completes. Unlike dropping the future, this gives a result,
    /// with the output so far, once the command is gone.
    pub fn cancel_on(mut self, signal: impl Future<Output = ()> + Send + 'a) -> Self {
        self.ends.cancel = Some(Box::pin(signal));
        self
    }

    #[tracing::instrument(name = "exec", skip_all, fields(sandbox = %self.sandbox.id()))]
    async fn send(self) -> Result<ExecResult> {
        let Self { sandbox, argv, options, ends, shell } = self;
        let command = Command { argv, options };
        let pending = sandbox
            .0
            .folder
            .begin(command.describe(sandbox.entry(if shell.is_some() { "run" } else { "exec" })))?;
        let result = async {
            let record = sandbox.admit().await?;
            sandbox.may_name(&record, command.options.user.as_deref())?;
            let program = command.argv.first().cloned().unwrap_or_default();
            let command = match shell {
                Some(shell) => command.approve_for(shell, &record)?,
                None => command.approve(&record, ends.stdin.is_some())?,
            };
            let channel = sandbox.channel(&record).await?;
            let longest_wait = record.profile.max_ttl;
            let ended = exec::run(&channel, command, ends, longest_wait, sandbox.has_expired());
            let result =
                sandbox.explained(with_refusals(&sandbox.0.folder, &record, ended).await).await;
            result.map_err(|error| with_advice(error, &program, &record))
        };
        pending.end_exec(result.await)
    }
}

crate::task::awaitable!(Exec => ExecResult);

/// Says how to get a program that is missing inside, if the host has it.
pub(super) fn with_advice(error: Error, program: &OsStr, record: &Record) -> Error {
    let Some(program) = program.to_str().filter(|_| error.code() == ErrorCode::ProgramNotFound)
    else {
        return error;
    };
    if program.contains(' ') || ["cd", "export", "source"].contains(&program) {
        return error
            .with_hint("a command is a program and its arguments; give a shell's line to `sh -c`");
    }
    let has_hosts_system =
        record.enforced.isolation == "namespace" && record.enforced.image.is_none();
    let program = Some(program).filter(|_| has_hosts_system);
    match program.and_then(|program| toolchains::advice_on(program, &record.profile.toolchains)) {
        Some(advice) => error.with_hint(advice),
        None => error,
    }
}

/// Runs a command. If it fails, its result says what the gateway has refused meanwhile.
async fn with_refusals(
    folder: &Folder,
    record: &Record,
    command: impl Future<Output = Result<ExecResult>>,
) -> Result<ExecResult> {
    let started = Instant::now();
    let mut result = command.await?;
    if !result.ok() {
        result.network_refusals = gateway::refusals(folder, record, started.elapsed()).await;
    }
    Ok(result)
}

/// Hands stdout (0) or stderr (1) to `taker`.
#[cfg(feature = "embed")]
pub fn chunks_to<'a>(mut exec: Exec<'a>, stream: usize, taker: &'a dyn exec::Taker) -> Exec<'a> {
    exec.ends.sinks[stream] = Some(Sink::Taker(taker, stream));
    exec
}

/// Runs one command of the profile's `setup`, in a sandbox that is not yet ready.
#[tracing::instrument(name = "setup", skip_all)]
pub(crate) async fn run_setup(
    folder: &Folder,
    record: &Record,
    channel: &Channel,
    argv: &[String],
) -> Result<()> {
    let options = ExecOptions {
        merge_stderr: true,
        user: record.superuser(),
        // Only its last lines are ever shown.
        max_output: Some(1 << 20),
        ..ExecOptions::default()
    };
    let command = Command { argv: argv.iter().map(Into::into).collect(), options };
    let pending =
        folder.begin(command.describe(AuditEntry::new("setup", Some(&record.identity))))?;
    let result = async {
        let command = command.approve(record, false)?;
        let ended = exec::run(channel, command, Ends::default(), Duration::ZERO, ready(false));
        with_refusals(folder, record, ended).await
    };
    let failure = match pending.end_exec(result.await) {
        Ok(result) if result.ok() => return Ok(()),
        Ok(result) => result.failure(),
        Err(error) if error.code() == ErrorCode::ConnectionLost => return Err(error),
        Err(error) => format!("did not start: {error}"),
    };
    Err(Error::new(ErrorCode::SetupFailed, format!("the setup command {argv:?} {failure}")))
}
