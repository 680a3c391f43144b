//! Replies that may be large: the room that they share, and sending them piece by piece.

use std::io::{self, BufWriter, Write};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use schemars::{JsonSchema, SchemaGenerator};
use serde::Serialize;
use tokio::runtime::Handle;
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::{self, Sender};

use super::reply::{JSON, Reply};

/// A reply up to this size is sent whole, and needs no room.
pub const SMALL: usize = 256 << 10;

/// How long a client may take nothing of a reply that has room which others wait for.
const STALL_LIMIT: Duration = Duration::from_secs(30);

/// A reply, and the room that it takes until it has been sent. As JSON it can be six times its size, so that is
/// never held.
pub struct Large<T>(pub T, pub Vec<OwnedSemaphorePermit>);

impl<T: Serialize + JsonSchema + Send + 'static> Reply for Large<T> {
    fn content(schemas: &mut SchemaGenerator) -> serde_json::Value {
        T::content(schemas)
    }

    fn respond(self) -> Response {
        let Self(value, room) = self;
        let mut whole = Capped(Vec::new());
        if serde_json::to_writer(&mut whole, &value).is_ok() {
            return ([(CONTENT_TYPE, JSON)], whole.0).into_response();
        }
        let (sender, mut pieces) = mpsc::channel(1);
        let is_whole = Arc::new(OnceLock::new());
        let (runtime, was_whole) = (Handle::current(), Arc::clone(&is_whole));
        tokio::task::spawn_blocking(move || {
            let _room = room;
            let mut writer = BufWriter::with_capacity(SMALL, Pieces { sender, runtime });
            if serde_json::to_writer(&mut writer, &value).is_ok() && writer.flush().is_ok() {
                let _ = is_whole.set(());
            }
            // A drop would try to write again.
            drop(writer.into_parts());
        });
        let body = stream::poll_fn(move |cx| {
            pieces.poll_recv(cx).map(|piece| match (piece, was_whole.get()) {
                (None, None) => Some(Err(io::Error::from(io::ErrorKind::TimedOut))),
                (piece, _) => piece.map(Ok),
            })
        });
        ([(CONTENT_TYPE, JSON)], Body::from_stream(body)).into_response()
    }
}

/// Fails once it would hold more than [`SMALL`].
struct Capped(Vec<u8>);

impl Write for Capped {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > SMALL {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Pieces {
    sender: Sender<Vec<u8>>,
    runtime: Handle,
}

impl Write for Pieces {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(SMALL)];
        let sent = self.runtime.block_on(self.sender.send_timeout(piece.into(), STALL_LIMIT));
        sent.map(|()| piece.len()).map_err(|_| io::ErrorKind::TimedOut.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
