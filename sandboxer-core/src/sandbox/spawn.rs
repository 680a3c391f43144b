//! Starting a background process, and finding one again.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::time::Duration;

use sandboxer_guest::wire::{self, Item, Message, ProcessAction, Request, Stream};

use super::Sandbox;
use super::command::{Command, setters};
use super::process::{Process, number_of, size};
use crate::connection::exec::Approved;
use crate::connection::{IDLE_TIMEOUT, within};
use crate::model::options::SpawnOptions;

use crate::task::{Cancel, settle};
use crate::{AuditEntry, ErrorCode, Result};

/// More than any honest guest has.
const MAX_LISTED: usize = 4096;

/// A process to start, from [`Sandbox::spawn`]. Await it.
#[must_use = "nothing runs until it is awaited"]
pub struct Spawn<'a> {
    sandbox: &'a Sandbox,
    argv: Vec<OsString>,
    pub(crate) options: SpawnOptions,
    attached: bool,
}

impl Sandbox {
    /// Starts a program in the background, where it goes on with no caller. It takes no exec slot.
    ///
    /// ```
    /// # async fn example(sandbox: sandboxer_core::Sandbox) -> sandboxer_core::Result<()> {
    /// let shell = sandbox.spawn(["bash"]).pty(24, 80).await?;
    /// shell.write("ls\n").await?;
    /// println!("{:?}", shell.read().await?.data);
    /// # Ok(()) }
    /// ```
    pub fn spawn(&self, argv: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Spawn<'_> {
        let argv = argv.into_iter().map(|arg| arg.as_ref().to_owned()).collect();
        Spawn { sandbox: self, argv, options: SpawnOptions::default(), attached: false }
    }

    /// The background processes, oldest first, with those that have lately ended.
    pub async fn processes(&self) -> Result<Vec<Process>> {
        let listed = self.ask(self.entry("processes"), Request::Processes, async |stream| {
            let mut processes = Vec::new();
            loop {
                match within(IDLE_TIMEOUT, stream.recv()).await? {
                    Item::Message(Message::Done) => return Ok(processes),
                    item if processes.len() < MAX_LISTED => {
                        processes.push(Process::new(self, item, None)?)
                    }
                    _ => return Err(Stream::out_of_turn().into()),
                }
            }
        });
        listed.await
    }

    /// A new handle on a background process. It reads from the oldest output that is still kept.
    pub async fn process(&self, process_id: impl AsRef<str>) -> Result<Process> {
        let id = process_id.as_ref();
        let entry =
            AuditEntry { process_id: Some(id.chars().take(64).collect()), ..self.entry("process") };
        // No process has the number 0.
        let request = Request::Process(number_of(id).unwrap_or(0), ProcessAction::Describe);
        let found = self.ask(entry, request, async |stream| {
            Process::new(self, within(IDLE_TIMEOUT, stream.recv()).await?, None)
        });
        found.await.map_err(|error| match error.code() {
            ErrorCode::ProcessNotFound => error
                .reword(ErrorCode::ProcessNotFound, |_| format!("there is no process {id:?}"))
                .with_hint(
                    "`processes` lists them; after a resume or a rollback they have new ids",
                ),
            _ => error,
        })
    }

    async fn ask<T>(
        &self,
        entry: AuditEntry,
        request: Request,
        exchange: impl AsyncFnOnce(Stream) -> Result<T>,
    ) -> Result<T> {
        let pending = self.0.folder.begin(entry)?;
        let asked = async {
            let stream = self.channel(&*self.admit().await?).await?.request(request)?;
            self.explained(exchange(stream).await).await
        };
        pending.end(asked.await)
    }
}

impl Spawn<'_> {
    setters!();

    /// Kills the process after this long. By default it may run until the sandbox ends.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options.timeout = Some(timeout);
        self
    }

    /// Gives the process a terminal of this size, with job control. All its output is then stdout.
    pub fn pty(mut self, rows: u16, cols: u16) -> Self {
        self.options.pty = Some((rows, cols));
        self
    }

    /// Ties the process to the returned handle, as `ssh` ties a session. The process then waits for
    /// that handle to read its output, so none is lost; is killed when the handle is dropped or the
    /// caller exits; and is not shared.
    pub fn attached(self, attached: bool) -> Self {
        Self { attached, ..self }
    }

    #[tracing::instrument(name = "spawn", skip_all, fields(sandbox = %self.sandbox.id()))]
    async fn send(self) -> Result<Process> {
        let Self { sandbox, argv, options, attached } = self;
        let pty = options.pty;
        let command = Command { argv, options: options.into() };
        let mut pending =
            sandbox.0.folder.begin_change(command.describe(sandbox.entry("spawn")))?;
        let sandbox = sandbox.clone();
        settle(sandbox.local().abandoned.clone(), |cancel| async move {
            let started = start(&sandbox, command, pty, attached, &cancel).await;
            if let Ok(process) = &started {
                pending.set_process(process.id());
            }
            pending.end(started)
        })
        .await
    }
}

async fn start(
    sandbox: &Sandbox,
    command: Command,
    pty: Option<(u16, u16)>,
    attached: bool,
    cancel: &Cancel,
) -> Result<Process> {
    let record = cancel.or(sandbox.admit()).await?;
    sandbox.may_name(&record, command.options.user.as_deref())?;
    // The profile's default timeout is for execs only.
    let has_timeout = command.options.timeout.is_some();
    let Approved { mut exec, .. } = command.approve(&record, true)?;
    exec.timeout = exec.timeout.filter(|_| has_timeout);
    let program = exec.argv[0].clone();
    let pty = pty.map(size).transpose()?;
    let ring = record.ring_size();
    let channel = cancel.or(sandbox.channel(&record)).await?;
    let spawn = wire::Spawn { exec, pty, ring, attached, restart: wire::Restart::Never };
    let stream = channel.request(Request::Spawn(spawn))?;
    let answer = cancel.interrupting(&stream, within(record.profile.max_ttl, stream.recv())).await;
    let item = sandbox.explained(answer).await.map_err(|error| match error.code() {
        ErrorCode::Busy => error.with_hint("kill one, or raise exec.max_background in the profile"),
        _ => super::exec::with_advice(error, &program, &record),
    })?;
    Process::new(sandbox, item, attached.then_some(stream))
}

crate::task::awaitable!(Spawn => Process);
