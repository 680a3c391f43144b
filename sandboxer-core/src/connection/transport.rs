//! The byte stream between the host and a guest.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use rustix::net::{SendAncillaryBuffer, SendFlags};
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::UnixStream;
use tokio::net::unix::OwnedWriteHalf;

use crate::state::ProcessStamp;

/// A reliable byte stream to a guest.
pub struct Transport {
    pub(crate) reader: Box<dyn AsyncRead + Send + Unpin>,
    pub(crate) writer: Box<dyn AsyncWrite + Send + Unpin>,
    /// The guest's own process, where this leads to it by a longer way.
    pub(crate) shortcut: Option<ProcessStamp>,
}

impl Transport {
    /// From the two directions of a socket, or a child's stdout and stdin. Dropping both must end
    /// the connection. Up to 64 KiB of noise, such as a login banner, may come first.
    pub fn new(
        reader: impl AsyncRead + Send + Unpin + 'static,
        writer: impl AsyncWrite + Send + Unpin + 'static,
    ) -> Self {
        Self { reader: Box::new(reader), writer: Box::new(writer), shortcut: None }
    }

    /// Drops `guard` when the connection has ended.
    pub(crate) fn holding(self, guard: impl Send + Unpin + 'static) -> Self {
        Self::new(Holding { reader: self.reader, _guard: guard }, self.writer)
    }
}

struct Holding<G> {
    reader: Box<dyn AsyncRead + Send + Unpin>,
    _guard: G,
}

impl<G: Unpin> AsyncRead for Holding<G> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.reader).poll_read(cx, buffer)
    }
}

impl From<UnixStream> for Transport {
    fn from(socket: UnixStream) -> Self {
        sandboxer_guest::wire::widen(&socket);
        let (reader, writer) = socket.into_split();
        Self::new(reader, NoSigpipe(writer))
    }
}

/// A plain write to a guest that has died raises `SIGPIPE`, which kills a host written in C.
struct NoSigpipe(OwnedWriteHalf);

impl AsyncWrite for NoSigpipe {
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let socket: &UnixStream = self.0.as_ref();
        let mut control = SendAncillaryBuffer::default();
        let mut send = || rustix::net::sendmsg(socket, slices, &mut control, SendFlags::NOSIGNAL);
        loop {
            ready!(socket.poll_write_ready(cx))?;
            match socket.try_io(Interest::WRITABLE, || Ok(send()?)) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                sent => return Poll::Ready(sent),
            }
        }
    }

    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
