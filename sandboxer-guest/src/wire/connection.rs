//! Many streams on one byte stream.
//!
//! Each end has a driver, a future that moves frames in and out. It never waits for a stream's
//! owner: the windows bound what it has to hold.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::OwnedWriteHalf;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use super::bypass::Bypass;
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

struct Outgoing {
    frame: Frame,
    _room: Option<OwnedSemaphorePermit>,
    bypassed: Option<Bypassed>,
}

/// A frame's payload that lies in a pipe.
pub(super) struct Bypassed {
    pub bypass: Bypass,
    pub length: usize,
    pub emptied: oneshot::Sender<()>,
}

/// The socket that a writer is, if it can take a [`Bypass`].
type SocketOf<W> = Option<fn(&W) -> &UnixStream>;

async fn write_batch<W: AsyncWrite + Unpin>(
    writer: &mut W,
    socket_of: SocketOf<W>,
    batch: &mut [Outgoing],
) -> io::Result<()> {
    for run in batch.split_inclusive_mut(|it| it.bypassed.is_some()) {
        let frames =
            run.iter().map(|it| (&it.frame, it.bypassed.as_ref().map_or(0, |it| it.length)));
        Frame::write_all(writer, frames).await?;
        let bypassed = run.last_mut().and_then(|last| last.bypassed.take());
        if let Some((Bypassed { bypass, length, emptied }, socket_of)) = bypassed.zip(socket_of) {
            bypass.empty_into(socket_of(writer), length).await?;
            let _ = emptied.send(());
        }
    }
    Ok(())
}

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
    pub is_socket: bool,
}

impl Link {
    fn new(is_socket: bool) -> (Arc<Self>, Driver) {
        let (outbox, outgoing) = mpsc::unbounded_channel();
        let streams = Arc::new(Streams(Mutex::new(Ok(HashMap::new()))));
        let why = Fault::lost("the connection was dropped");
        let driver = Driver { streams: Arc::clone(&streams), outgoing, why };
        let room = Arc::new(Semaphore::new(OUTBOX));
        (Arc::new(Self { streams, outbox, room, is_socket }), driver)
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
        self.post_with(frame, room, None);
    }

    pub fn post_with(
        &self,
        frame: Frame,
        room: Option<OwnedSemaphorePermit>,
        bypassed: Option<Bypassed>,
    ) {
        // If the driver is gone, it has already told every stream.
        let _ = self.outbox.send(Outgoing { frame, _room: room, bypassed });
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
    async fn run<W: AsyncWrite + Unpin>(
        mut self,
        mut reader: impl AsyncRead + Unpin,
        mut writer: W,
        socket_of: SocketOf<W>,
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
                writable =
                    writable && write_batch(&mut writer, socket_of, &mut batch).await.is_ok();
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
        let (link, driver) = Link::new(false);
        tokio::spawn(
            driver.run(reader, writer, None, |_| Err(Fault::lost("the guest opened a stream"))),
        );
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
        writer: impl AsyncWrite + Unpin,
        accept: impl FnMut(Result<Request, Fault>, Stream),
    ) -> Result<(), Fault> {
        Self::run(reader, writer, None, accept).await
    }

    /// The same on a Unix socket, to which output can pass with no copy.
    pub(crate) async fn serve_socket(
        reader: impl AsyncRead + Unpin,
        writer: OwnedWriteHalf,
        accept: impl FnMut(Result<Request, Fault>, Stream),
    ) -> Result<(), Fault> {
        Self::run(reader, writer, Some(AsRef::as_ref), accept).await
    }

    async fn run<W: AsyncWrite + Unpin>(
        reader: impl AsyncRead + Unpin,
        mut writer: W,
        socket_of: SocketOf<W>,
        mut accept: impl FnMut(Result<Request, Fault>, Stream),
    ) -> Result<(), Fault> {
        let mut reader = BufReader::with_capacity(READ_BUFFER, reader);
        greeting::send(&mut writer).await?;
        greeting::expect(&mut reader).await?;
        let (link, driver) = Link::new(socket_of.is_some());
        let opened = |frame: Frame| {
            let request = postcard::from_bytes(&frame.payload).map_err(|_| {
                Fault::new(FaultKind::Invalid, "the guest does not know this request")
            });
            accept(request, link.stream(frame.stream)?);
            Ok(())
        };
        driver.run(reader, writer, socket_of, opened).await;
        Ok(())
    }
}
