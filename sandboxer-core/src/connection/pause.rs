//! The host's side of a pause.
//!
//! The guest cannot see whether a snapshot is getting on, as an engine's `commit` happens outside it.
//! So it keeps a pause only while it hears from the holder, and one that is stopped holds up nobody.

use std::sync::Arc;

use sandboxer_guest::wire::{Message, PAUSE_LEASE, Request, Stream};
use tokio::task::JoinHandle;

use super::{Channel, IDLE_TIMEOUT, within};
use crate::{Error, Result};

/// The workload stands still, and no command starts or file is written, until this ends or is dropped.
pub(crate) struct Pause {
    stream: Arc<Stream>,
    keep_alive: JoinHandle<()>,
}

impl Pause {
    /// Returns once every process is still.
    pub async fn begin(channel: &Channel) -> Result<Self> {
        let stream = Arc::new(channel.request(Request::Pause)?);
        let keep_alive = tokio::spawn(keep_alive(Arc::clone(&stream)));
        let pause = Self { stream, keep_alive };
        within(IDLE_TIMEOUT, pause.stream.recv_done()).await?;
        Ok(pause)
    }

    /// Fails if the guest has said that it let the workload go on.
    pub async fn check(&self) -> Result<()> {
        tokio::select! {
            biased;
            said = self.stream.recv() => {
                let fault = said.err().unwrap_or_else(Stream::out_of_turn);
                Err(Error::from(fault).because("the pause did not hold"))
            }
            () = std::future::ready(()) => Ok(()),
        }
    }

    /// Lets the workload go on. An error means that it may have done so earlier, and that what was
    /// read meanwhile may not be of one moment.
    pub async fn end(self) -> Result<()> {
        self.keep_alive.abort();
        let ended = async {
            // If the guest has closed the stream, its reason is still to be read.
            let _ = self.stream.send(&Message::Done).await;
            self.stream.recv_done().await
        };
        within(IDLE_TIMEOUT, ended).await.map_err(|error| error.because("the pause did not hold"))
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        self.keep_alive.abort();
        // The task holds the stream until its runtime next gets to it.
        self.stream.close();
    }
}

async fn keep_alive(stream: Arc<Stream>) {
    loop {
        tokio::time::sleep(PAUSE_LEASE / 15).await;
        if stream.send(&Message::KeepAlive).await.is_err() {
            return;
        }
    }
}
