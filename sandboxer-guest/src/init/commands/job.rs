//! One background process: its output, its input, and what callers can do to it.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use rustix::process::Signal;
use tokio::sync::{Mutex, Notify, SetOnce};

use super::exec::{Commands, Ended};
use super::output::Output;
use super::pipe::Writer;
use super::ring::Ring;
use super::tail::Tail;
use super::terminal::Terminal;
use crate::error::{Context, Fault, FaultKind};
use crate::init::processes::process_tree::{self, ProcessTree};
use crate::wire::{Item, MAX_CHUNK, Message, ProcessAction, ProcessInfo, Size, Stream};

pub struct Job {
    /// The process as it was at its start. [`Job::info`] gives it as it is now.
    pub info: ProcessInfo,
    pub process_tree: ProcessTree,
    /// Set when the process is gone. Its last output may still be on its way to the rings.
    pub exited: SetOnce<()>,
    /// Whether a caller has sent it a signal that ends processes.
    pub is_dismissed: Cell<bool>,
    ending: SetOnce<Ended>,
    stdin: Mutex<Option<Writer>>,
    terminal: RefCell<Option<Terminal>>,
    size: Cell<Option<Size>>,
    /// For stdout and for stderr.
    rings: [RefCell<Ring>; 2],
    /// How far the starter of an attached process has read.
    taken: [Cell<u64>; 2],
    changed: Notify,
}

impl Job {
    pub fn new(
        info: ProcessInfo,
        process_tree: ProcessTree,
        stdin: Option<Writer>,
        terminal: Option<Terminal>,
    ) -> Self {
        // An attached process must have room for what comes while its starter catches up.
        let capacity = (info.ring as usize).max(if info.attached { 8 * MAX_CHUNK } else { 0 });
        Self {
            size: info.pty.into(),
            info: ProcessInfo { ring: capacity as u32, ..info },
            process_tree,
            exited: SetOnce::new(),
            is_dismissed: Cell::new(false),
            ending: SetOnce::new(),
            stdin: stdin.into(),
            terminal: terminal.into(),
            rings: [(); 2].map(|()| Ring::new(capacity).into()),
            taken: Default::default(),
            changed: Notify::new(),
        }
    }

    pub fn info(&self) -> ProcessInfo {
        ProcessInfo { pty: self.size.get(), running: self.is_running(), ..self.info.clone() }
    }

    pub fn is_running(&self) -> bool {
        !self.ending.initialized()
    }

    pub fn held(&self) -> usize {
        self.rings.iter().map(|ring| ring.borrow().held()).sum()
    }

    async fn until(&self, holds: impl Fn() -> bool) {
        loop {
            let changed = self.changed.notified();
            if holds() {
                return;
            }
            changed.await;
        }
    }

    /// Moves one stream into its ring until `tail` ends.
    pub async fn pump(&self, index: usize, output: Option<Output>, tail: &Tail) {
        let Some(mut output) = output else { return };
        let ring = &self.rings[index];
        let keep = async |bytes: bytes::Bytes| {
            ring.borrow_mut().push(&bytes);
            self.changed.notify_waiters();
            let is_within = |chunks: usize| {
                !self.info.attached
                    || ring.borrow().total()
                        <= self.taken[index].get() + (chunks * MAX_CHUNK) as u64
            };
            // What a full pipe holds at the exit is taken in with no reader.
            let has_room_for_the_rest = async {
                self.exited.wait().await;
                self.until(|| is_within(4)).await
            };
            tokio::select! {
                biased;
                () = self.until(|| is_within(1)) => tokio::task::yield_now().await,
                () = has_room_for_the_rest => {}
                () = tail.ended() => {}
            }
            Ok(())
        };
        let _ = output.forward(tail, &keep).await;
        if self.info.pty.is_none() {
            output.drain();
        }
    }

    pub async fn finish(&self, ending: Ended) {
        let _ = self.ending.set(ending);
        self.changed.notify_waiters();
        self.terminal.take();
        self.stdin.lock().await.take();
    }

    pub async fn answer(
        &self,
        action: ProcessAction,
        commands: &Commands,
        stream: &Stream,
    ) -> Result<(), Fault> {
        match action {
            ProcessAction::Describe => return stream.send(&Message::Process(self.info())).await,
            ProcessAction::Result { timeout } => {
                let ended = *within(timeout, "end", self.ending.wait()).await?;
                return self.result(ended, stream).await;
            }
            ProcessAction::Write => self.write(stream).await?,
            ProcessAction::CloseStdin => self.close_stdin().await,
            ProcessAction::Resize(size) => {
                if let Some(terminal) = &*self.terminal.borrow() {
                    terminal.resize(size).context(|| "cannot resize")?;
                }
                self.size.set(self.size.get().map(|_| size));
            }
            ProcessAction::Signal(signal) => self.signal(signal.into(), commands).await?,
            ProcessAction::Read { stderr, from, max_bytes, timeout, by_starter } => {
                let ring = &self.rings[usize::from(stderr)];
                if by_starter {
                    self.taken[usize::from(stderr)].set(from.min(ring.borrow().total()));
                    self.changed.notify_waiters();
                }
                let has_news = || ring.borrow().total() > from || !self.is_running();
                within(timeout, "write anything", self.until(has_news)).await?;
                let (lost, bytes) =
                    ring.borrow().read(from, (max_bytes as usize).clamp(1, MAX_CHUNK));
                if lost > 0 {
                    stream.send(&Message::Lost { stderr, bytes: lost }).await?;
                }
                stream.send_data(bytes.into()).await?;
            }
        }
        stream.send(&Message::Done).await
    }

    /// One writer at a time has stdin, and none past the process's exit.
    async fn with_stdin(
        &self,
        work: impl AsyncFnOnce(&mut Option<Writer>) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        tokio::select! {
            biased;
            done = async { work(&mut *self.stdin.lock().await).await } => done,
            _ = self.exited.wait() => Err(closed()),
        }
    }

    async fn write(&self, stream: &Stream) -> Result<(), Fault> {
        let has_written_all = Cell::new(false);
        let copy = async |stdin: &mut Option<Writer>| {
            let stdin = stdin.as_mut().ok_or_else(closed)?;
            while let Some(data) = stream.recv_data().await? {
                has_written_all.set(false);
                stdin.write_all(data).await.map_err(|_| closed())?;
                has_written_all.set(true);
            }
            Ok(())
        };
        match self.with_stdin(copy).await {
            // The process may exit on these very bytes, before the caller has said that they are the last.
            Err(_)
                if self.exited.initialized()
                    && has_written_all.get()
                    && stream.recv_data().await?.is_none() =>
            {
                Ok(())
            }
            written => written,
        }
    }

    async fn close_stdin(&self) {
        let key = self.terminal.borrow().as_ref().map(Terminal::end_of_file);
        let close = async |stdin: &mut Option<Writer>| {
            match (key, stdin.as_mut()) {
                (Some(key), Some(keyboard)) => drop(keyboard.write_all(vec![key].into()).await),
                _ => *stdin = None,
            }
            Ok(())
        };
        let _ = self.with_stdin(close).await;
    }

    async fn signal(&self, number: i32, commands: &Commands) -> Result<(), Fault> {
        let signal = Signal::from_named_raw(number).ok_or_else(|| {
            Fault::new(FaultKind::Invalid, format!("there is no signal {number}"))
        })?;
        if signal == Signal::CONT {
            // `SIGCONT` would undo a pause.
            commands.gate.clock.running().await;
        }
        if [Signal::INT, Signal::QUIT, Signal::KILL, Signal::TERM].contains(&signal) {
            self.is_dismissed.set(true);
        }
        let marks = &commands.marks;
        match (signal == Signal::KILL, self.exited.initialized()) {
            (true, false) => {
                self.process_tree.kill(marks).await;
                let _ = tokio::time::timeout(Duration::from_secs(2), self.ending.wait()).await;
            }
            // Its pid may be another's by now, but what it left running still has its mark.
            (true, true) => {
                process_tree::kill_marked(marks, |mark| mark == self.process_tree.mark, None).await
            }
            (false, false) => {
                let _ = rustix::process::kill_process_group(self.process_tree.leader, signal);
            }
            (false, true) => {}
        }
        Ok(())
    }

    async fn result(&self, ended: Ended, stream: &Stream) -> Result<(), Fault> {
        for (ring, stderr) in self.rings.iter().zip([false, true]) {
            let (head, bytes, tail) = ring.borrow().ends();
            let item = if stderr { Item::Stderr } else { Item::Data };
            for part in [
                item(head.into()),
                Item::Message(Message::Lost { stderr, bytes }),
                item(tail.into()),
            ] {
                stream.send_item(part).await?;
            }
        }
        stream.send(&ended.into()).await
    }
}

/// Waits for `event`. `what` completes "the process did not ...", for the timeout's message.
async fn within<T>(
    timeout: Option<Duration>,
    what: &str,
    event: impl Future<Output = T>,
) -> Result<T, Fault> {
    let Some(timeout) = timeout else { return Ok(event.await) };
    let late = |_| {
        Fault::new(FaultKind::WaitTimeout, format!("the process did not {what} within {timeout:?}"))
    };
    tokio::time::timeout(timeout, event).await.map_err(late)
}

fn closed() -> Fault {
    Fault::new(FaultKind::Io, "cannot write to the process: it has ended, or its stdin is closed")
}
