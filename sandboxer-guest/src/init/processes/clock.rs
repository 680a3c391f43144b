//! The workload's own time, which stands still while it is paused.

use std::time::{Duration, Instant};

use tokio::sync::watch;

use crate::wire::{Message, Stream};

pub struct Clock {
    epoch: Instant,
    pauses: watch::Sender<Pauses>,
}

#[derive(Clone, Copy, Default)]
struct Pauses {
    /// The total length of the pauses that have ended.
    total: Duration,
    /// When the current pause began.
    since: Option<Instant>,
}

impl Default for Clock {
    fn default() -> Self {
        Self { epoch: Instant::now(), pauses: watch::Sender::default() }
    }
}

impl Clock {
    pub fn now(&self) -> Duration {
        let Pauses { total, since } = *self.pauses.borrow();
        since.unwrap_or_else(Instant::now).duration_since(self.epoch).saturating_sub(total)
    }

    pub fn pause(&self) {
        self.pauses.send_modify(|pauses| pauses.since = Some(Instant::now()));
    }

    pub fn resume(&self) {
        self.pauses.send_modify(|pauses| {
            pauses.total += pauses.since.take().map_or(Duration::ZERO, |since| since.elapsed());
        });
    }

    /// Waits until there is no pause.
    pub async fn running(&self) {
        self.until(|pauses| pauses.since.is_none()).await;
    }

    /// Waits for `length` of this clock's time. It never returns during a pause.
    pub async fn sleep(&self, length: Duration) {
        let end = self.now().saturating_add(length);
        loop {
            self.running().await;
            let left = end.saturating_sub(self.now());
            if left.is_zero() {
                return;
            }
            tokio::time::sleep(left).await;
        }
    }

    /// Tells the host of each pause, since it holds a command's deadline too. It never returns.
    pub async fn report_pauses<T>(&self, stream: &Stream) -> T {
        let mut told = self.pauses.borrow().total;
        loop {
            // A whole pause may have come and gone while the stream was full.
            self.until(|pauses| pauses.since.is_some() || pauses.total > told).await;
            let _ = stream.send(&Message::Paused).await;
            let total = self.until(|pauses| pauses.since.is_none()).await.total;
            let _ = stream.send(&Message::Resumed { after: total - told }).await;
            told = total;
        }
    }

    async fn until(&self, holds: impl FnMut(&Pauses) -> bool) -> Pauses {
        // The wait fails only if the sender is dropped, and this borrows it.
        self.pauses.subscribe().wait_for(holds).await.map(|pauses| *pauses).unwrap_or_default()
    }
}
