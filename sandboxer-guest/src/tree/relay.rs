//! A tree on a stream: each entry is a message, and a file's contents end with `Done`.

use std::time::Duration;

use bytes::Bytes;
use tokio::runtime::Handle;

use super::{Entry, Poured, Sink, Source};
use crate::error::Fault;
use crate::wire::{Item, Message, Stream};

/// A stream for blocking code, on a thread of the runtime's blocking pool.
pub struct Relay<'a> {
    stream: &'a Stream,
    runtime: Handle,
    deadline: Option<Duration>,
    is_interruptible: bool,
}

impl<'a> Relay<'a> {
    /// Gives up if one step takes the peer longer than `deadline`.
    pub fn new(stream: &'a Stream, deadline: Option<Duration>) -> Self {
        Self { stream, runtime: Handle::current(), deadline, is_interruptible: false }
    }

    /// Makes each step fail once the peer has interrupted or closed the stream, whatever is unread.
    pub fn interruptible(self) -> Self {
        Self { is_interruptible: true, ..self }
    }

    /// Sends a message.
    pub fn send(&self, message: &Message) -> Result<(), Fault> {
        self.wait(self.stream.send(message)).map_err(|fault| self.peer_fault(fault))
    }

    /// See [`Stream::recv_data`].
    pub fn recv_data(&self) -> Result<Option<Bytes>, Fault> {
        self.wait(self.stream.recv_data())
    }

    /// Waits for [`Message::Done`].
    pub fn recv_done(&self) -> Result<(), Fault> {
        self.wait(self.stream.recv_done())
    }

    fn wait<T>(&self, step: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
        let step = async {
            tokio::select! {
                biased;
                () = self.stream.unwanted(), if self.is_interruptible => Err(Fault::cancelled()),
                done = step => done,
            }
        };
        self.runtime.block_on(async {
            let Some(deadline) = self.deadline else { return step.await };
            let stalled = |_| Err(Fault::lost("the peer stopped responding"));
            tokio::time::timeout(deadline, step).await.unwrap_or_else(stalled)
        })
    }

    /// A peer that closes the stream on a sender has usually said why.
    fn peer_fault(&self, fault: Fault) -> Fault {
        if self.stream.is_unwanted() { self.recv_done().err().unwrap_or(fault) } else { fault }
    }
}

impl Source for Relay<'_> {
    fn entry(&mut self) -> Result<Entry, Fault> {
        match self.wait(self.stream.recv())? {
            Item::Message(Message::Entry(entry)) => Ok(entry),
            _ => Err(Stream::out_of_turn()),
        }
    }

    fn pour(&mut self, sink: &mut dyn Sink) -> Result<Option<Poured>, Fault> {
        match self.wait(self.stream.recv())? {
            Item::Data(data) => Poured::data(data, sink).map(Some),
            Item::Message(Message::Hole(length)) => Poured::hole(length, sink).map(Some),
            Item::Message(Message::Done) => Ok(None),
            _ => Err(Stream::out_of_turn()),
        }
    }
}

impl Sink for Relay<'_> {
    fn entry(&mut self, entry: Entry) -> Result<(), Fault> {
        self.send(&Message::Entry(entry))
    }

    fn write(&mut self, data: Bytes) -> Result<(), Fault> {
        self.wait(self.stream.send_data(data)).map_err(|fault| self.peer_fault(fault))
    }

    fn hole(&mut self, length: u64) -> Result<(), Fault> {
        self.send(&Message::Hole(length))
    }

    fn end_file(&mut self) -> Result<(), Fault> {
        self.send(&Message::Done)
    }
}
