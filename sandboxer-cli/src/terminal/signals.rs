//! SIGINT, SIGTERM and SIGHUP, for the verbs that have something to undo.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};

const KINDS: [SignalKind; 3] =
    [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()];

pub struct Signals {
    sources: [Signal; 3],
    caught: Option<SignalKind>,
}

impl Signals {
    /// From here on these signals no longer end the process.
    pub fn catch() -> io::Result<Self> {
        let [interrupt, terminate, hangup] = KINDS.map(signal);
        Ok(Self { sources: [interrupt?, terminate?, hangup?], caught: None })
    }

    /// Completes once one of the signals has arrived, now or earlier.
    pub async fn arrival(&mut self) {
        if self.caught.is_some() {
            return;
        }
        let [interrupt, terminate, hangup] = &mut self.sources;
        self.caught = Some(tokio::select! {
            _ = interrupt.recv() => KINDS[0],
            _ = terminate.recv() => KINDS[1],
            _ = hangup.recv() => KINDS[2],
        });
    }

    /// The code that a shell gives for the signal that has arrived.
    pub fn exit_code(&self) -> Option<u8> {
        self.caught.map(|kind| 128 + kind.as_raw_value() as u8)
    }
}
