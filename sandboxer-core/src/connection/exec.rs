//! One command's traffic with the guest: stdin in, output out, and a deadline of the host's own.

use std::io;
use std::pin::{Pin, pin};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use sandboxer_guest::wire::{Exec, Item, Message, Request, Stream};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::Instant;

use super::{Channel, within};
use crate::model::Output;
use crate::task::BoxFuture;
use crate::{Error, ErrorCode, ExecResult, Outcome, Result};

/// How long after a command's deadline the guest may take to say that it has ended.
const GRACE: Duration = Duration::from_secs(15);

/// How much output can still be under way then: full pipes and a full window, with room to spare.
const MAX_LATE_BYTES: usize = 16 << 20;

const STDIN_CHUNK: usize = 64 << 10;

/// How much is kept of the output of a command of our own.
const MAX_UPKEEP_OUTPUT: usize = 64 << 20;

/// A command that has passed the profile's checks.
pub struct Approved {
    pub exec: Exec,
    /// The kept shell that is to run it.
    pub shell: Option<u64>,
    pub max_output: usize,
    /// Whether the request or the profile named `max_output`.
    pub is_cap_chosen: bool,
}

pub enum Input<'a> {
    Bytes(Bytes),
    Reader(Pin<Box<dyn AsyncRead + Send + 'a>>),
}

pub type Callback<'a> = Box<dyn FnMut(&[u8]) -> io::Result<()> + Send + 'a>;

pub enum Sink<'a> {
    Callback(Callback<'a>),
    Writer(Pin<Box<dyn AsyncWrite + Send + 'a>>),
    #[cfg_attr(not(feature = "embed"), expect(dead_code))]
    Taker(&'a dyn Taker, usize),
}

/// Takes the chunks of stdout (0) and stderr (1) themselves, which spares a binding a copy.
pub trait Taker: Sync {
    /// The command waits for this.
    fn take(&self, stream: usize, chunk: Bytes) -> BoxFuture<'_, ()>;
}

impl Sink<'_> {
    async fn take(&mut self, bytes: Bytes) -> io::Result<()> {
        match self {
            Self::Callback(callback) => callback(&bytes),
            Self::Writer(writer) => {
                writer.write_all(&bytes).await?;
                writer.flush().await
            }
            Self::Taker(taker, stream) => {
                taker.take(*stream, bytes).await;
                Ok(())
            }
        }
    }
}

/// The caller's ends of a command.
#[derive(Default)]
pub struct Ends<'a> {
    pub stdin: Option<Input<'a>>,
    /// For stdout and for stderr.
    pub sinks: [Option<Sink<'a>>; 2],
    pub cancel: Option<BoxFuture<'a, ()>>,
}

/// Runs a command to its end. `longest_wait` bounds its wait in the queue, and the pauses: no sandbox
/// lives longer. `has_expired` is asked if the guest is lost.
pub async fn run(
    channel: &Channel,
    command: Approved,
    ends: Ends<'_>,
    longest_wait: Duration,
    has_expired: impl Future<Output = bool>,
) -> Result<ExecResult> {
    let Approved { exec, shell, max_output, is_cap_chosen } = command;
    let Ends { stdin, sinks, cancel } = ends;
    let timeout = exec.timeout.unwrap_or(longest_wait);
    let stream = channel.request(match shell {
        Some(shell) => Request::Run(shell, exec),
        None => Request::Exec(exec),
    })?;
    let mut exchange = Exchange {
        stream: &stream,
        sinks,
        output: Output::new(max_output, is_cap_chosen),
        deadline: Deadline::new(timeout, longest_wait),
        queue: Some((longest_wait, timeout)),
        queued: None,
        started: Instant::now(),
    };

    match exchange.drive(stdin, cancel).await {
        Err(error) if error.code() == ErrorCode::ConnectionLost && has_expired.await => {
            if exchange.queued.is_some() {
                let message = "the sandbox expired while the command waited for its turn";
                return Err(Error::new(ErrorCode::Expired, message));
            }
            let duration = exchange.started.elapsed();
            Ok(ExecResult::of_outcome(Outcome::Expired, duration, exchange.output))
        }
        ended => ended,
    }
}

/// Runs a command of our own, which takes no slot. Its timeout also bounds the pauses.
pub async fn upkeep(channel: &Channel, exec: Exec, stdin: Option<Input<'_>>) -> Result<ExecResult> {
    let timeout = exec.timeout.unwrap_or_default();
    let stream = channel.request(Request::Upkeep(exec))?;
    let mut exchange = Exchange {
        stream: &stream,
        sinks: [None, None],
        output: Output::new(MAX_UPKEEP_OUTPUT, false),
        deadline: Deadline::new(timeout, timeout),
        queue: Some((timeout, timeout)),
        queued: None,
        started: Instant::now(),
    };
    exchange.drive(stdin, None).await
}

fn caller_failed(action: &str, error: io::Error) -> Error {
    Error::new(ErrorCode::Io, format!("the command was cancelled: cannot {action}: {error}"))
        .with_source(error)
}

/// Sends stdin. Returns only if the caller's reader fails: the guest's failures show in what it sends.
async fn feed(stream: &Stream, stdin: Option<Input<'_>>) -> Error {
    match stdin {
        None => return std::future::pending().await,
        Some(Input::Bytes(bytes)) => drop(stream.send_data(bytes).await),
        Some(Input::Reader(mut reader)) => loop {
            let mut chunk = BytesMut::with_capacity(STDIN_CHUNK);
            match reader.read_buf(&mut chunk).await {
                Err(error) => return caller_failed("read its stdin", error),
                Ok(1..) if stream.send_data(chunk.split().freeze()).await.is_ok() => {}
                Ok(_) => break,
            }
        },
    }
    let _ = stream.send(&Message::Done).await;
    std::future::pending().await
}

struct Exchange<'a, 'b> {
    stream: &'a Stream,
    sinks: [Option<Sink<'b>>; 2],
    output: Output,
    deadline: Deadline,
    /// The longest wait for a slot and the command's timeout, until the guest has queued it once.
    queue: Option<(Duration, Duration)>,
    /// The command's timeout, while it is queued.
    queued: Option<Duration>,
    started: Instant,
}

impl Exchange<'_, '_> {
    async fn drive(
        &mut self,
        stdin: Option<Input<'_>>,
        cancel: Option<BoxFuture<'_, ()>>,
    ) -> Result<ExecResult> {
        let cancelled = pin!(async {
            match cancel {
                Some(signal) => signal.await,
                None => std::future::pending().await,
            }
        });
        let given_up = tokio::select! {
            biased;
            () = cancelled => None,
            error = feed(self.stream, stdin) => Some(error),
            ended = self.receive() => match ended? {
                Ok(result) => return Ok(result),
                Err(error) => Some(caller_failed("pass on the output", error)),
            },
        };

        // Wait for the guest's word, so that the command is gone by the time the caller hears of it.
        self.stream.interrupt();
        self.sinks = [None, None];
        self.deadline.restart(Duration::ZERO);
        let ended = self.receive().await;
        given_up.map_or_else(|| Ok(ended??), Err)
    }

    /// Passes on the output until the command ends. The inner error is that of a sink.
    async fn receive(&mut self) -> Result<io::Result<ExecResult>> {
        loop {
            let (index, bytes) = match self.deadline.recv(self.stream).await? {
                Item::Data(bytes) => (0, bytes),
                Item::Stderr(bytes) => (1, bytes),
                Item::Message(Message::Exited { exit, duration, reached }) => {
                    let output = std::mem::replace(&mut self.output, Output::new(0, false));
                    return Ok(Ok(ExecResult::new(exit, duration, reached, output)));
                }
                Item::Message(message) => {
                    self.move_deadline(&message).ok_or_else(Stream::out_of_turn)?;
                    continue;
                }
            };
            self.output.streams[index].push(&bytes);
            if let Some(sink) = &mut self.sinks[index] {
                if let Err(error) = sink.take(bytes).await {
                    return Ok(Err(error));
                }
                // Behind a slow callback more is always waiting, and a cancel must get its turn.
                tokio::task::yield_now().await;
            }
            tokio::task::coop::consume_budget().await;
        }
    }

    /// The guest can move the deadline when it queues the command, when it starts it, and for a
    /// pause. `None` for a message that is out of turn.
    fn move_deadline(&mut self, message: &Message) -> Option<()> {
        match message {
            Message::Queued => {
                let (wait, timeout) = self.queue.take()?;
                self.queued = Some(timeout);
                self.deadline.restart(wait);
            }
            Message::Started => {
                self.deadline.restart(self.queued.take()?);
                self.started = Instant::now();
            }
            Message::Paused if !self.deadline.is_paused => self.deadline.is_paused = true,
            Message::Resumed { after } if self.deadline.is_paused => self.deadline.resume(*after),
            _ => return None,
        }
        Some(())
    }
}

/// The guest enforces a timeout. This holds it too, against a guest that is stuck or lies. Only
/// time spent waiting for the guest counts against the grace, so a slow sink is not blamed on it.
struct Deadline {
    at: Instant,
    grace: Duration,
    bytes: usize,
    /// How much longer pauses may put it off.
    pause_allowance: Duration,
    is_paused: bool,
}

impl Deadline {
    fn new(timeout: Duration, pause_allowance: Duration) -> Self {
        let at = Instant::now() + timeout;
        Self { at, grace: GRACE, bytes: MAX_LATE_BYTES, pause_allowance, is_paused: false }
    }

    fn restart(&mut self, timeout: Duration) {
        *self = Self { is_paused: self.is_paused, ..Self::new(timeout, self.pause_allowance) };
    }

    fn resume(&mut self, pause: Duration) {
        let granted = pause.min(self.pause_allowance);
        self.pause_allowance -= granted;
        self.at += granted;
        self.is_paused = false;
    }

    async fn recv(&mut self, stream: &Stream) -> Result<Item> {
        let at = if self.is_paused { self.at + self.pause_allowance } else { self.at };
        let before = Instant::now();
        let item = within(at.saturating_duration_since(before) + self.grace, stream.recv()).await?;
        let now = Instant::now();
        self.grace = self.grace.saturating_sub(now.saturating_duration_since(before.max(at)));
        if now > at + GRACE {
            let length = match &item {
                Item::Data(bytes) | Item::Stderr(bytes) => bytes.len(),
                Item::Message(_) => 0,
            };
            let overrun = || {
                Error::new(
                    ErrorCode::ConnectionLost,
                    "the guest let a command run past its deadline",
                )
            };
            self.bytes = self.bytes.checked_sub(length + 64).ok_or_else(overrun)?;
        }
        Ok(item)
    }
}
