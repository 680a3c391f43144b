//! One request's exchange, and its flow control.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use tokio::sync::{Notify, OwnedSemaphorePermit, oneshot};

use super::bypass::Bypass;
use super::connection::{Bypassed, Link};
use super::frame::{Frame, Kind, MAX_CHUNK};
use super::{Item, Message};
use crate::error::{Context, Fault};

/// How many bytes one end may send that the other has not yet taken.
pub(super) const WINDOW: usize = 1 << 20;

/// Each frame is charged this much beyond its payload, so that empty ones are bounded too.
const FRAME_COST: usize = 64;

fn cost(payload: &Bytes) -> usize {
    payload.len() + FRAME_COST
}

/// The part of a stream that the connection's reader fills.
#[derive(Default)]
pub(super) struct Mailbox {
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    inbox: VecDeque<Frame>,
    /// Sent by us and not yet credited by the peer.
    sent: usize,
    /// Sent by the peer and not yet credited by us.
    received: usize,
    /// The part of `received` that has left the inbox.
    taken: usize,
    interrupted: bool,
    closed: Option<Fault>,
}

impl Mailbox {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes in a frame from the peer. An error means that the peer broke the protocol.
    pub fn deliver(&self, frame: Frame) -> Result<(), Fault> {
        let mut state = self.state();
        match frame.kind {
            Kind::Credit => {
                let credit = frame.payload[..].try_into().map_or(u32::MAX, u32::from_be_bytes);
                let left = state.sent.checked_sub(credit as usize);
                state.sent = left.ok_or_else(|| Fault::lost("the peer credited unsent bytes"))?;
            }
            Kind::Interrupt => state.interrupted = true,
            _ => {
                state.received += cost(&frame.payload);
                if state.received > WINDOW {
                    return Err(Fault::lost("the peer overran its window"));
                }
                state.inbox.push_back(frame);
            }
        }
        drop(state);
        self.changed.notify_waiters();
        Ok(())
    }

    pub fn close(&self, why: Fault) {
        self.state().closed.get_or_insert(why);
        self.changed.notify_waiters();
    }

    async fn until<T>(&self, mut check: impl FnMut(&mut State) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(value) = check(&mut self.state()) {
                return value;
            }
            changed.await;
        }
    }
}

/// One end of a stream. It can send and receive at the same time, and closes when dropped.
pub struct Stream {
    id: u32,
    link: Arc<Link>,
    mailbox: Arc<Mailbox>,
}

impl Stream {
    pub(super) fn new(id: u32, link: Arc<Link>, mailbox: Arc<Mailbox>) -> Self {
        Self { id, link, mailbox }
    }

    /// Sends a message, once the window has room.
    pub async fn send(&self, message: &Message) -> Result<(), Fault> {
        let payload = postcard::to_stdvec(message).ok().filter(|bytes| bytes.len() <= MAX_CHUNK);
        let payload = payload.ok_or_else(|| Fault::lost("a message does not fit in a frame"))?;
        self.send_frame(Kind::Message, payload.into()).await
    }

    /// Sends bytes of any length as [`Item::Data`].
    pub async fn send_data(&self, data: Bytes) -> Result<(), Fault> {
        self.send_chunks(Kind::Data, data).await
    }

    /// Sends bytes of any length as [`Item::Stderr`].
    pub async fn send_stderr(&self, data: Bytes) -> Result<(), Fault> {
        self.send_chunks(Kind::Stderr, data).await
    }

    /// Sends on what another stream received.
    pub async fn send_item(&self, item: Item) -> Result<(), Fault> {
        match item {
            Item::Message(message) => self.send(&message).await,
            Item::Data(data) => self.send_data(data).await,
            Item::Stderr(data) => self.send_stderr(data).await,
        }
    }

    async fn send_chunks(&self, kind: Kind, mut data: Bytes) -> Result<(), Fault> {
        while !data.is_empty() {
            self.send_frame(kind, data.split_to(data.len().min(MAX_CHUNK))).await?;
        }
        Ok(())
    }

    /// A way to send what is in a pipe with no copy, if this connection has one.
    pub(crate) fn bypass(&self) -> Option<Bypass> {
        self.link.is_socket.then(Bypass::new).flatten()
    }

    /// Sends the `length` bytes in `bypass`, which is empty afterwards.
    pub(crate) async fn send_bypassed(
        &self,
        is_stderr: bool,
        bypass: &Bypass,
        length: usize,
    ) -> Result<(), Fault> {
        let kind = if is_stderr { Kind::Stderr } else { Kind::Data };
        // A pipe's capacity counts buffers, and one that came from a socket can be larger than a page.
        if length > MAX_CHUNK {
            let bytes = bypass.read(length).context(|| "cannot read a command's output")?;
            return self.send_chunks(kind, bytes.into()).await;
        }
        let room = self.reserve(length + FRAME_COST).await?;
        let (emptied, is_empty) = oneshot::channel();
        let frame = Frame { kind, stream: self.id, payload: Bytes::new() };
        self.link.post_with(
            frame,
            room,
            Some(Bypassed { bypass: bypass.clone(), length, emptied }),
        );
        tokio::select! {
            biased;
            Ok(()) = is_empty => Ok(()),
            why = self.closed() => Err(why),
        }
    }

    async fn send_frame(&self, kind: Kind, payload: Bytes) -> Result<(), Fault> {
        let room = self.reserve(cost(&payload)).await?;
        self.link.post(Frame { kind, stream: self.id, payload }, room);
        Ok(())
    }

    /// Waits for room in the window, which it takes, and in the outbox.
    async fn reserve(&self, cost: usize) -> Result<Option<OwnedSemaphorePermit>, Fault> {
        loop {
            self.mailbox
                .until(|state| match &state.closed {
                    Some(why) => Some(Err(why.clone())),
                    None => (state.sent + cost <= WINDOW).then_some(Ok(())),
                })
                .await?;
            // The window first: a stream that is stuck must not sit on room that others could use.
            let room = tokio::select! {
                biased;
                room = self.link.room(cost) => room,
                why = self.closed() => return Err(why),
            };
            let mut state = self.mailbox.state();
            // Another sender on this stream, as stderr is beside stdout, may have filled it meanwhile.
            if state.sent + cost <= WINDOW {
                state.sent += cost;
                return Ok(room);
            }
        }
    }

    /// The next item. What the peer sent before it closed the stream still arrives.
    ///
    /// A [`Message::Failed`] arrives as the error. Nothing is lost if the future is dropped.
    pub async fn recv(&self) -> Result<Item, Fault> {
        let (frame, credit) = self
            .mailbox
            .until(|state| {
                let Some(frame) = state.inbox.pop_front() else {
                    return state.closed.clone().map(Err);
                };
                state.taken += cost(&frame.payload);
                let due = state.taken >= WINDOW / 4;
                let credit = if due { std::mem::take(&mut state.taken) } else { 0 };
                state.received -= credit;
                Some(Ok((frame, credit as u32)))
            })
            .await?;
        if credit > 0 {
            self.signal(Kind::Credit, Bytes::copy_from_slice(&credit.to_be_bytes()));
        }
        match frame.kind {
            // It would count as progress, and be none.
            _ if frame.payload.is_empty() => Err(Fault::lost("the peer sent an empty frame")),
            Kind::Data => Ok(Item::Data(frame.payload)),
            Kind::Stderr => Ok(Item::Stderr(frame.payload)),
            _ => match postcard::from_bytes(&frame.payload) {
                Ok(Message::Failed(fault)) => Err(fault),
                Ok(message) => Ok(Item::Message(message)),
                Err(_) => Err(Fault::lost("the peer sent a malformed message")),
            },
        }
    }

    /// The next bytes of a run of data, or `None` at the [`Message::Done`] that ends it.
    pub async fn recv_data(&self) -> Result<Option<Bytes>, Fault> {
        match self.recv().await? {
            Item::Data(data) => Ok(Some(data)),
            Item::Message(Message::Done) => Ok(None),
            _ => Err(Self::out_of_turn()),
        }
    }

    /// Waits for [`Message::Done`].
    pub async fn recv_done(&self) -> Result<(), Fault> {
        self.recv_data().await?.map_or(Ok(()), |_| Err(Self::out_of_turn()))
    }

    /// The fault for an item that the exchange does not allow at this point.
    pub fn out_of_turn() -> Fault {
        Fault::lost("the peer spoke out of turn")
    }

    /// Asks the peer to wind up the exchange early.
    pub fn interrupt(&self) {
        self.signal(Kind::Interrupt, Bytes::new());
    }

    /// Whether the peer has interrupted or closed the stream.
    pub fn is_unwanted(&self) -> bool {
        let state = self.mailbox.state();
        state.interrupted || state.closed.is_some()
    }

    /// Whether the stream is closed, however much is still unread.
    pub fn is_closed(&self) -> bool {
        self.mailbox.state().closed.is_some()
    }

    /// Waits until the peer interrupts or closes the stream.
    pub async fn unwanted(&self) {
        self.mailbox
            .until(|state| (state.interrupted || state.closed.is_some()).then_some(()))
            .await;
    }

    /// Waits until the stream is closed, however much is still unread.
    pub async fn closed(&self) -> Fault {
        self.mailbox.until(|state| state.closed.clone()).await
    }

    /// Closes the stream, also for other tasks or threads that hold it.
    pub fn close(&self) {
        if self.link.forget(self.id).is_some() {
            self.signal(Kind::Close, Bytes::new());
        }
        self.mailbox.state().inbox.clear();
        self.mailbox.close(Fault::lost("the request was given up"));
    }

    fn signal(&self, kind: Kind, payload: Bytes) {
        self.link.post(Frame { kind, stream: self.id, payload }, None);
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.close();
    }
}
