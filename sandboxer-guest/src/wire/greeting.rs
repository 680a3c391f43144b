//! The first bytes in each direction: a marker and the protocol version.

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::VERSION;
use crate::error::Fault;

/// Its first byte does not recur in it, which lets `expect` search without backtracking.
const MARKER: &[u8] = b"\xffsandboxer";

/// How much may come before the marker. A remote login prints banners on the same stream.
const MAX_NOISE: usize = 64 << 10;

pub(super) async fn send(writer: &mut (impl AsyncWrite + Unpin)) -> Result<(), Fault> {
    let greeting = [MARKER, &VERSION.to_be_bytes()].concat();
    writer.write_all(&greeting).await.map_err(cut)?;
    writer.flush().await.map_err(cut)
}

pub(super) async fn expect(reader: &mut (impl AsyncRead + Unpin)) -> Result<(), Fault> {
    let mut matched = 0;
    for _ in 0..MAX_NOISE {
        let byte = reader.read_u8().await.map_err(cut)?;
        matched =
            if byte == MARKER[matched] { matched + 1 } else { usize::from(byte == MARKER[0]) };
        if matched == MARKER.len() {
            return match reader.read_u16().await.map_err(cut)? {
                VERSION => Ok(()),
                other => Err(Fault::lost(format!(
                    "the peer speaks version {other} of the protocol, and this build version {VERSION}; \
                     another release started the sandbox, so stop it and resume it"
                ))),
            };
        }
    }
    Err(Fault::lost("the peer does not speak the protocol"))
}

fn cut(_: std::io::Error) -> Fault {
    Fault::lost("the connection ended before the greeting")
}
