//! A handle on a background process.

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use sandboxer_guest::wire::{
    Item, MAX_CHUNK, MAX_RING, Message, ProcessAction, Request, Size, Stream,
};
use serde::Serialize;
use tokio::time::Instant;

use super::Sandbox;
use crate::connection::{IDLE_TIMEOUT, within};
use crate::model::{MAX_DURATION, Output};
use crate::profile::DEFAULT_MAX_OUTPUT;
use crate::state::Record;
use crate::{AuditEntry, Error, ErrorCode, ExecResult, OutputStream, Result};

const ID_PREFIX: &str = "proc-";
const MAX_ARGV_BYTES: usize = 32 << 10;

/// A background process, as of when its handle was made.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ProcessInfo {
    /// The id by which [`Sandbox::process`] finds the process again.
    pub process_id: String,
    /// The first 4 KiB of the command, as text.
    pub argv: Vec<String>,
    /// The process's pid, as the sandbox sees it.
    pub pid: u32,
    /// The member who started the process, unless the owner did.
    pub member: Option<String>,
    /// The rows and columns of the process's terminal, if it has one.
    pub pty: Option<(u16, u16)>,
    /// Whether the process was still running.
    pub running: bool,
}

/// Some output of a background process.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Chunk {
    /// Empty at the end of the stream.
    pub data: Vec<u8>,
    /// How many bytes before these were dropped from the ring before this reader came for them.
    pub lost: u64,
}

/// A handle on a background process, from [`Sandbox::spawn`] or [`Sandbox::process`].
///
/// Each handle has its own place in the output, which its clones share. Dropping it stops nothing,
/// unless it was [attached](crate::Spawn::attached).
#[derive(Clone)]
pub struct Process(Arc<Shared>);

struct Shared {
    sandbox: Sandbox,
    info: ProcessInfo,
    number: u64,
    ring: usize,
    is_shared_terminal: bool,
    cursors: [AtomicU64; 2],
    has_written: AtomicBool,
    attachment: Option<Stream>,
    /// When [`crate::frames::next_data`] may next give a frame.
    next_frame: Mutex<Instant>,
}

pub(super) fn number_of(id: &str) -> Option<u64> {
    id.strip_prefix(ID_PREFIX)?.parse().ok().filter(|number| id == format!("{ID_PREFIX}{number}"))
}

pub(crate) fn size((rows, cols): (u16, u16)) -> Result<Size> {
    if rows == 0 || cols == 0 {
        return Err(Error::invalid("a terminal needs at least one row and one column"));
    }
    Ok(Size { rows, cols })
}

/// What a call does to a process, which decides who may make it and whether it is logged.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Effect {
    Looks,
    Types,
    Ends,
}

impl Process {
    pub(super) fn new(sandbox: &Sandbox, answer: Item, attachment: Option<Stream>) -> Result<Self> {
        let Item::Message(Message::Process(found)) = answer else {
            return Err(Stream::out_of_turn().into());
        };
        if found.argv.iter().chain(&found.member).map(|text| text.len() + 1).sum::<usize>()
            > MAX_ARGV_BYTES
        {
            return Err(Stream::out_of_turn().into());
        }
        let info = ProcessInfo {
            process_id: format!("{ID_PREFIX}{}", found.number),
            argv: found.argv,
            pid: found.pid,
            member: found.member,
            pty: found.pty.map(|size| (size.rows, size.cols)),
            running: found.running,
        };
        Ok(Self(Arc::new(Shared {
            sandbox: sandbox.clone(),
            number: found.number,
            ring: MAX_RING.min(found.ring as usize),
            is_shared_terminal: info.pty.is_some() && !found.attached,
            info,
            cursors: Default::default(),
            has_written: AtomicBool::new(false),
            attachment,
            next_frame: Mutex::new(Instant::now()),
        })))
    }

    /// The process's id.
    pub fn id(&self) -> &str {
        &self.0.info.process_id
    }

    /// The process as it was when this handle was made.
    pub fn info(&self) -> &ProcessInfo {
        &self.0.info
    }

    /// Writes to the process's stdin, or types into its terminal. This waits while that is full.
    pub async fn write(&self, data: impl Into<Vec<u8>>) -> Result<()> {
        let data = data.into().into();
        let transmit = async |stream: Stream, _| {
            let send =
                async { stream.send_data(data).await.and(stream.send(&Message::Done).await) };
            within(MAX_DURATION, async { tokio::join!(send, stream.recv_done()).1 }).await
        };
        self.call("write", Effect::Types, ProcessAction::Write, transmit).await
    }

    /// Closes the process's stdin. On a terminal, this types the end-of-file key.
    pub async fn close_stdin(&self) -> Result<()> {
        self.call("close_stdin", Effect::Types, ProcessAction::CloseStdin, done).await
    }

    /// Changes the size of the process's terminal.
    pub async fn resize(&self, rows: u16, cols: u16) -> Result<()> {
        if self.0.info.pty.is_none() {
            return Err(Error::invalid(format!("{} has no terminal", self.id())));
        }
        self.call("resize", Effect::Types, ProcessAction::Resize(size((rows, cols))?), done).await
    }

    /// Sends a signal, from 1 to 31, to the process's group. Signal 9 kills all that it started.
    pub async fn kill(&self, signal: i32) -> Result<()> {
        let number = u8::try_from(signal).ok().filter(|number| (1..=31).contains(number));
        let number = number
            .ok_or_else(|| Error::invalid(format!("the signal {signal} is not from 1 to 31")))?;
        self.call("kill", Effect::Ends, ProcessAction::Signal(number), done).await
    }

    /// Waits for the next output that this handle has not read. Nothing is lost if the future is dropped.
    pub fn read(&self) -> Read<'_> {
        Read { process: self, stream: OutputStream::Stdout, timeout: None, max_bytes: MAX_CHUNK }
    }

    /// Waits for the process's result, which has both ends of the output, read or not.
    pub fn wait(&self) -> Wait<'_> {
        Wait { process: self, timeout: None }
    }

    /// The process's result, if it has ended.
    pub async fn poll(&self) -> Result<Option<ExecResult>> {
        match self.wait().timeout(Duration::ZERO).await {
            Err(error) if error.code() == ErrorCode::WaitTimeout => Ok(None),
            result => result.map(Some),
        }
    }

    /// Takes back a read whose result could not be delivered.
    #[cfg(feature = "embed")]
    #[doc(hidden)]
    pub fn unread(&self, stream: OutputStream, length: u64) {
        self.0.cursors[stream as usize].fetch_sub(length, Ordering::SeqCst);
    }

    /// How many bytes of each stream are kept.
    #[cfg(feature = "embed")]
    #[doc(hidden)]
    pub fn ring_size(&self) -> usize {
        self.0.ring
    }

    pub(crate) fn next_frame(&self) -> &Mutex<Instant> {
        &self.0.next_frame
    }

    /// Every call is checked. Logged are refusals, signals, and the first input of each handle: a line
    /// for each key would swamp the log, and show how someone types.
    async fn call<T, F>(
        &self,
        op: &str,
        effect: Effect,
        action: ProcessAction,
        exchange: impl FnOnce(Stream, Arc<Record>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let Shared { sandbox, number, has_written, .. } = &*self.0;
        let admitted = sandbox
            .admit()
            .await
            .and_then(|record| self.check_allowed(effect, &record).map(|()| record));
        let is_first_input = || {
            effect == Effect::Types && op != "resize" && !has_written.swap(true, Ordering::Relaxed)
        };
        let is_logged = admitted.is_err() || effect == Effect::Ends || is_first_input();
        let signal =
            if let ProcessAction::Signal(signal) = action { Some(signal.into()) } else { None };
        let entry =
            || AuditEntry { process_id: Some(self.id().into()), signal, ..sandbox.entry(op) };
        let pending = is_logged.then(|| sandbox.0.folder.begin(entry())).transpose()?;
        let called = async {
            let record = admitted?;
            let stream =
                sandbox.channel(&record).await?.request(Request::Process(*number, action))?;
            let answer = exchange(stream, record).await;
            let is_lost = answer.as_ref().is_err_and(|it| it.code() == ErrorCode::ConnectionLost);
            if is_lost && effect == Effect::Looks && sandbox.has_expired().await {
                // A look changes nothing, so one that the expiry cut short is as good as refused.
                sandbox.must_be_running().await?;
            }
            sandbox.explained(answer).await
        };
        let result = called.await;
        match pending {
            Some(pending) => pending.end(result),
            None => result,
        }
    }

    fn check_allowed(&self, effect: Effect, record: &Record) -> Result<()> {
        let Shared { sandbox, info, is_shared_terminal, .. } = &*self.0;
        let is_theirs = sandbox.0.member == info.member || sandbox.is_privileged(record);
        match effect {
            _ if is_theirs => Ok(()),
            Effect::Looks if *is_shared_terminal || info.pty.is_none() => Ok(()),
            Effect::Types if *is_shared_terminal => Ok(()),
            _ => Err(Error::new(ErrorCode::NotGranted, format!("{} is someone else's", self.id()))
                .with_hint("only its starter, the owner or a sudoer may do that")),
        }
    }
}

async fn done(stream: Stream, _record: Arc<Record>) -> Result<()> {
    within(MAX_DURATION, stream.recv_done()).await
}

/// The guest enforces `timeout`. This longer one holds against a guest that does not.
fn host_timeout(timeout: Option<Duration>) -> Duration {
    timeout.unwrap_or(MAX_DURATION) + IDLE_TIMEOUT
}

impl fmt::Debug for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Process")
            .field("id", &self.id())
            .field("argv", &self.0.info.argv)
            .finish_non_exhaustive()
    }
}

/// A read, from [`Process::read`]. Await it.
#[must_use = "nothing happens until it is awaited"]
pub struct Read<'a> {
    process: &'a Process,
    stream: OutputStream,
    timeout: Option<Duration>,
    max_bytes: usize,
}

impl Read<'_> {
    /// Reads this stream. The default is stdout.
    pub fn stream(self, stream: OutputStream) -> Self {
        Self { stream, ..self }
    }

    /// Fails with `wait_timeout` if nothing comes within `timeout`. Zero takes only what is there.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout.min(MAX_DURATION)), ..self }
    }

    /// Takes at most this many bytes. The default, and the most, is 256 KiB.
    pub fn max_bytes(self, max_bytes: usize) -> Self {
        Self { max_bytes: max_bytes.clamp(1, MAX_CHUNK), ..self }
    }

    async fn send(self) -> Result<Chunk> {
        let Self { process, stream, timeout, max_bytes } = self;
        let cursor = &process.0.cursors[stream as usize];
        let stderr = stream == OutputStream::Stderr;
        let receive = |stream: Stream, _| async move {
            let mut chunk = Chunk::default();
            loop {
                match within(host_timeout(timeout), stream.recv()).await? {
                    Item::Message(Message::Lost { bytes: bytes @ 1.., .. }) if chunk.lost == 0 => {
                        chunk.lost = bytes
                    }
                    Item::Data(data) if chunk.data.is_empty() && data.len() <= max_bytes => {
                        chunk.data = data.into()
                    }
                    Item::Message(Message::Done) => return Ok(chunk),
                    _ => return Err(Stream::out_of_turn().into()),
                }
            }
        };
        loop {
            let from = cursor.load(Ordering::SeqCst);
            let action = ProcessAction::Read {
                stderr,
                from,
                max_bytes: max_bytes as u32,
                timeout,
                by_starter: process.0.attachment.is_some(),
            };
            let chunk = process.call("read", Effect::Looks, action, receive).await?;
            let next = from.saturating_add(chunk.lost).saturating_add(chunk.data.len() as u64);
            // Otherwise a clone has had these bytes.
            if cursor.compare_exchange(from, next, Ordering::SeqCst, Ordering::SeqCst).is_ok() {
                return Ok(chunk);
            }
        }
    }
}

crate::task::awaitable!(Read => Chunk);

/// A wait, from [`Process::wait`]. Await it.
#[must_use = "nothing happens until it is awaited"]
pub struct Wait<'a> {
    process: &'a Process,
    timeout: Option<Duration>,
}

impl Wait<'_> {
    /// Fails with `wait_timeout` after this long, and kills nothing.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout.min(MAX_DURATION)), ..self }
    }

    async fn send(self) -> Result<ExecResult> {
        let Self { process, timeout } = self;
        let ring = process.0.ring;
        let receive = |stream: Stream, record: Arc<Record>| async move {
            let cap = record.profile.exec.max_output;
            let mut output = Output::new(ring, cap != DEFAULT_MAX_OUTPUT && cap <= ring as u64);
            // The bound keeps a lying guest from sending for ever.
            for _ in 0..4 * (ring / MAX_CHUNK + 3) {
                match within(host_timeout(timeout), stream.recv()).await? {
                    Item::Data(bytes) => output.streams[0].push(&bytes),
                    Item::Stderr(bytes) => output.streams[1].push(&bytes),
                    Item::Message(Message::Lost { stderr, bytes }) => {
                        output.streams[usize::from(stderr)].skip(bytes)
                    }
                    Item::Message(Message::Exited { exit, duration, reached }) => {
                        return Ok(ExecResult::new(exit, duration, reached, output));
                    }
                    Item::Message(_) => break,
                }
            }
            Err(Stream::out_of_turn().into())
        };
        process.call("wait", Effect::Looks, ProcessAction::Result { timeout }, receive).await
    }
}

crate::task::awaitable!(Wait => ExecResult);
