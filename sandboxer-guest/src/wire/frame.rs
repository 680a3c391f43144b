//! Frames: a kind (1 byte), a stream id and a payload length (4 bytes each, big-endian), a payload.

use std::io::{self, IoSlice};

use bytes::{BufMut, Bytes};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::buffer;
use crate::error::Fault;

/// The largest payload of a frame, other than one that opens a stream.
pub const MAX_CHUNK: usize = 256 << 10;

/// The largest encoded request. Linux allows a command line and its environment 2 MiB by default.
pub const MAX_REQUEST: usize = 4 << 20;

const HEADER: usize = 9;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// Host to guest: a new stream, and its request.
    Open = 1,
    Message = 2,
    Data = 3,
    Stderr = 4,
    /// Widens the peer's window by a number of bytes.
    Credit = 5,
    /// Asks the peer to wind up. It needs no credit, so it arrives even if the stream is full.
    Interrupt = 6,
    /// The sender will neither send nor read on this stream again.
    Close = 7,
}

impl Kind {
    pub(super) const ALL: [Self; 7] = {
        use Kind::*;
        [Open, Message, Data, Stderr, Credit, Interrupt, Close]
    };

    pub(super) fn allows(self, length: usize) -> bool {
        match self {
            Self::Open => length <= MAX_REQUEST,
            Self::Message | Self::Data | Self::Stderr => length <= MAX_CHUNK,
            Self::Credit => length == size_of::<u32>(),
            Self::Interrupt | Self::Close => length == 0,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Frame {
    pub kind: Kind,
    pub stream: u32,
    pub payload: Bytes,
}

impl Frame {
    fn header(&self, length: usize) -> [u8; HEADER] {
        let mut header = [0; HEADER];
        let mut rest = &mut header[..];
        rest.put_u8(self.kind as u8);
        rest.put_u32(self.stream);
        rest.put_u32(length as u32);
        header
    }

    /// Reads one frame. Its length is checked before anything is allocated for it.
    pub async fn read(reader: &mut (impl AsyncRead + Unpin)) -> Result<Self, Fault> {
        let mut header = [0; HEADER];
        reader.read_exact(&mut header).await.map_err(cut)?;
        let [kind, s0, s1, s2, s3, length @ ..] = header;
        let length = u32::from_be_bytes(length) as usize;
        let kind = Kind::ALL
            .into_iter()
            .find(|known| *known as u8 == kind && known.allows(length))
            .ok_or_else(|| Fault::lost(format!("bad frame: kind {kind}, {length} bytes")))?;

        let mut payload = buffer::take(length).limit(length);
        while payload.has_remaining_mut() {
            if reader.read_buf(&mut payload).await.map_err(cut)? == 0 {
                return Err(Fault::lost("the connection ended in the middle of a frame"));
            }
        }
        let stream = u32::from_be_bytes([s0, s1, s2, s3]);
        Ok(Self { kind, stream, payload: buffer::lend(payload.into_inner()) })
    }

    /// Writes `frames` in as few calls as the writer allows, without copying their payloads. Each comes with the number
    /// of bytes that the caller is to add to its payload.
    pub async fn write_all<'a>(
        writer: &mut (impl AsyncWrite + Unpin),
        frames: impl Iterator<Item = (&'a Self, usize)>,
    ) -> io::Result<()> {
        let parts: Vec<_> = frames
            .map(|(frame, more)| (frame.header(frame.payload.len() + more), &frame.payload))
            .collect();
        let slices = parts.iter().flat_map(|(head, body)| [IoSlice::new(head), IoSlice::new(body)]);
        let mut slices: Vec<_> = slices.collect();
        let mut rest = &mut slices[..];
        while !rest.is_empty() {
            match writer.write_vectored(rest).await? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                written => IoSlice::advance_slices(&mut rest, written),
            }
        }
        writer.flush().await
    }
}

fn cut(error: io::Error) -> Fault {
    match error.kind() {
        io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset => {
            Fault::lost("the connection ended")
        }
        _ => Fault::lost(format!("the connection failed: {error}")),
    }
}
