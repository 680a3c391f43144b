//! Showing the output of a background process.

use std::io;
use std::time::Duration;

use sandboxer_core::{Chunk, Error, ErrorCode, OutputStream, Process, Result};
use tokio::io::{AsyncWrite, AsyncWriteExt};

use super::output;

/// Shows what is kept, and then the rest as it comes, until its end.
pub async fn follow(process: &Process) -> Result<()> {
    let copy = async |stream| loop {
        let chunk = process.read().stream(stream).await?;
        show(process, stream, &chunk).await?;
        if chunk.data.is_empty() {
            return Result::Ok(());
        }
    };
    // A terminal has only one stream.
    if process.info().pty.is_some() {
        return copy(OutputStream::Stdout).await;
    }
    tokio::try_join!(copy(OutputStream::Stdout), copy(OutputStream::Stderr)).map(drop)
}

/// Shows what is kept, and waits for no more.
pub async fn so_far(process: &Process) -> Result<()> {
    kept_of(process, OutputStream::Stdout).await?;
    if process.info().pty.is_none() {
        kept_of(process, OutputStream::Stderr).await?;
    }
    Ok(())
}

async fn kept_of(process: &Process, stream: OutputStream) -> Result<()> {
    // A process that writes without a pause is never caught up with, so this takes one ring's worth at most.
    let mut left = process.ring_size();
    while left > 0 {
        let chunk =
            match process.read().stream(stream).max_bytes(left).timeout(Duration::ZERO).await {
                Err(error) if error.code() == ErrorCode::WaitTimeout => break,
                chunk => chunk?,
            };
        show(process, stream, &chunk).await?;
        if chunk.data.is_empty() {
            break;
        }
        left -= chunk.data.len();
    }
    Ok(())
}

async fn show(process: &Process, stream: OutputStream, chunk: &Chunk) -> Result<()> {
    if chunk.lost > 0 && process.info().pty.is_none() {
        output::warn(format_args!("{} bytes of {stream} are no longer kept", chunk.lost));
    }
    let written = match stream {
        OutputStream::Stdout => write(tokio::io::stdout(), &chunk.data).await,
        _ => write(tokio::io::stderr(), &chunk.data).await,
    };
    written.map_err(|error| Error::from(io::Error::from(error.kind())).with_source(error))
}

async fn write(mut to: impl AsyncWrite + Unpin, data: &[u8]) -> io::Result<()> {
    to.write_all(data).await?;
    to.flush().await
}
