//! Many streams on one byte stream.
//!
//! Each end has a driver, a future that moves frames in and out. It never waits for a stream's
//! owner: the windows bound what it has to hold.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::frame::{Frame, Kind, MAX_CHUNK, MAX_REQUEST};
use super::stream::Mailbox;
use super::{Request, Stream, greeting};
use crate::error::{Fault, FaultKind};

/// How much may wait to be written. A new request is never behind more than this.
const OUTBOX: usize = 2 * MAX_CHUNK + 4096;

/// Large payloads bypass the buffer, so it only has to batch small frames.
const READ_BUFFER: usize = 4096;

/// Lets a Unix socket hold more than one frame, so that its two ends can work at the same time.
pub fn widen(socket: impl AsFd) {
    // The kernel doubles it.
    let _ = rustix::net::sockopt::set_socket_send_buffer_size(socket, 2 * MAX_CHUNK);
}

type Outgoing = (Frame, Option<OwnedSemaphorePermit>);

/// The open streams, or why the connection ended.
struct Streams(Mutex<Result<HashMap<u32, Arc<Mailbox>>, Fault>>);

impl Streams {
    fn lock(&self) -> MutexGuard<'_, Result<HashMap<u32, Arc<Mailbox>>, Fault>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn remove(&self, id: u32) -> Option<Arc<Mailbox>> {
        self.lock().as_mut().ok()?.remove(&id)
    }

    fn route(&self, frame: Frame) -> Result<(), Fault> {
        if frame.kind == Kind::Close {
            if let Some(mailbox) = self.remove(frame.stream) {
                mailbox.close(Fault::lost("the peer closed the stream"));
            }
            return Ok(());
        }
        // No mailbox is no error: frames that were in flight cross our close.
        let mailbox = self.lock().as_ref().ok().and_then(|open| open.get(&frame.stream).cloned());
        mailbox.map_or(Ok(()), |mailbox| mailbox.deliver(frame))
    }
}

/// What the streams of a connection share.
pub(super) struct Link {
    streams: Arc<Streams>,
    outbox: mpsc::UnboundedSender<Outgoing>,
    room: Arc<Semaphore>,
}

impl Link {
    fn new() -> (Arc<Self>, Driver) {
        let (outbox, outgoing) = mpsc::unbounded_channel();
        let streams = Arc::new(Streams(Mutex::new(Ok(HashMap::new()))));
        let why = Fault::lost("the connection was dropped");
        let driver = Driver { streams: Arc::clone(&streams), outgoing, why };
        (Arc::new(Self { streams, outbox, room: Arc::new(Semaphore::new(OUTBOX)) }), driver)
    }

    fn stream(self: &Arc<Self>, id: u32) -> Result<Stream, Fault> {
        let mailbox = Arc::<Mailbox>::default();
        let mut streams = self.streams.lock();
        let open = streams.as_mut().map_err(|why| why.clone())?;
        if open.contains_key(&id) {
            return Err(Fault::lost(format!("stream {id} is already open")));
        }
        open.insert(id, Arc::clone(&mailbox));
        Ok(Stream::new(id, Arc::clone(self), mailbox))
    }

    /// Waits for room in the outbox. Senders get it in turn.
    pub async fn room(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        Arc::clone(&self.room).acquire_many_owned(bytes as u32).await.ok()
    }

    pub fn post(&self, frame: Frame, room: Option<OwnedSemaphorePermit>) {
        // If the driver is gone, it has already told every stream.
        let _ = self.outbox.send((frame, room));
    }

    pub fn forget(&self, id: u32) -> Option<Arc<Mailbox>> {
        self.streams.remove(id)
    }
}

/// Moves the frames. However it ends, even by being dropped, every stream hears of it.
struct Driver {
    streams: Arc<Streams>,
    outgoing: mpsc::UnboundedReceiver<Outgoing>,
    why: Fault,
}

impl Driver {
    async fn run(
        mut self,
        mut reader: impl AsyncRead + Unpin,
        mut writer: impl AsyncWrite + Unpin,
        mut opened: impl FnMut(Frame) -> Result<(), Fault>,
    ) {
        let Self { streams, outgoing, why } = &mut self;
        let read = async {
            loop {
                let handled = Frame::read(&mut reader).await.and_then(|frame| match frame.kind {
                    Kind::Open => opened(frame),
                    _ => streams.route(frame),
                });
                if let Err(fault) = handled {
                    return fault;
                }
            }
        };
        let write = async {
            let mut batch = Vec::new();
            let mut writable = true;
            // After a failed write the reader goes on: the peer may have said why it left.
            while outgoing.recv_many(&mut batch, 64).await > 0 {
                let frames = batch.iter().map(|(frame, _)| frame);
                writable = writable && Frame::write_all(&mut writer, frames).await.is_ok();
                batch.clear();
            }
            let _ = writer.shutdown().await;
        };
        tokio::select! {
            biased;
            () = write => {}
            fault = read => *why = fault,
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let open = std::mem::replace(&mut *self.streams.lock(), Err(self.why.clone()));
        for mailbox in open.into_iter().flat_map(HashMap::into_values) {
            mailbox.close(self.why.clone());
        }
    }
}

/// The host's end of a connection. It ends once this and all of its streams are dropped.
pub struct Client {
    link: Arc<Link>,
    next_id: AtomicU32,
}

impl Client {
    /// Greets the guest, and leaves the driver running as a task.
    pub async fn connect(
        reader: impl AsyncRead + Send + Unpin + 'static,
        mut writer: impl AsyncWrite + Send + Unpin + 'static,
    ) -> Result<Self, Fault> {
        let mut reader = BufReader::with_capacity(READ_BUFFER, reader);
        greeting::send(&mut writer).await?;
        greeting::expect(&mut reader).await?;
        let (link, driver) = Link::new();
        tokio::spawn(driver.run(reader, writer, |_| Err(Fault::lost("the guest opened a stream"))));
        Ok(Self { link, next_id: AtomicU32::new(0) })
    }

    /// Sends `request` on a new stream. After an error, nothing was sent.
    pub fn open(&self, request: &Request) -> Result<Stream, Fault> {
        let payload = postcard::to_stdvec(request).ok().filter(|bytes| bytes.len() <= MAX_REQUEST);
        let payload = Bytes::from(payload.ok_or_else(|| {
            let limit = MAX_REQUEST >> 20;
            Fault::new(FaultKind::TooLarge, format!("the request is larger than {limit} MiB"))
        })?);
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let stream = self.link.stream(id)?;
        self.link.post(Frame { kind: Kind::Open, stream: id, payload }, None);
        Ok(stream)
    }

    /// Whether the connection is known to have ended.
    pub fn is_closed(&self) -> bool {
        self.link.streams.lock().is_err()
    }

    /// Waits until the connection has ended.
    pub async fn closed(&self) {
        self.link.outbox.closed().await;
    }
}

/// The guest's end of a connection.
pub struct Server;

impl Server {
    /// Hands each request to `accept` until the connection ends.
    ///
    /// A request that cannot be decoded arrives as a fault, so that it can be answered.
    pub async fn serve(
        reader: impl AsyncRead + Unpin,
        mut writer: impl AsyncWrite + Unpin,
        mut accept: impl FnMut(Result<Request, Fault>, Stream),
    ) -> Result<(), Fault> {
        let mut reader = BufReader::with_capacity(READ_BUFFER, reader);
        greeting::send(&mut writer).await?;
        greeting::expect(&mut reader).await?;
        let (link, driver) = Link::new();
        let opened = |frame: Frame| {
            let request = postcard::from_bytes(&frame.payload).map_err(|_| {
                Fault::new(FaultKind::Invalid, "the guest does not know this request")
            });
            accept(request, link.stream(frame.stream)?);
            Ok(())
        };
        driver.run(reader, writer, opened).await;
        Ok(())
    }
}
