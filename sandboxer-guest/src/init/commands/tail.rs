//! The output that comes after a command's own process has exited.
//!
//! A filter, as in `exec > >(tee log)`, still has the command's last lines to pass on. A server that
//! was left behind holds the same pipe, and may never close it.

use std::cell::Cell;
use std::time::Duration;

use tokio::sync::SetOnce;

use crate::init::processes::clock::Clock;
use crate::init::processes::process_tree::ProcessTree;

/// The wait ends once the pipes' holders are silent and asleep for this long, and none is a filter.
const QUIET: Duration = Duration::from_millis(200);
/// The longest wait in all.
const LONGEST: Duration = Duration::from_secs(2);
/// Waiting for a slow host does not count until this much has come, which is more than pipes hold.
const BACKLOG: usize = 4 << 20;

/// What the pipes of one command share.
pub struct Tail {
    open: Cell<usize>,
    closed: SetOnce<()>,
    over: SetOnce<()>,
    bytes: Cell<usize>,
    /// How many of the pipes are waiting for the host.
    sending: Cell<usize>,
}

impl Tail {
    /// A tail that waits for this many `pipes` to close. A terminal never does, and counts as none.
    pub fn new(pipes: usize) -> Self {
        Self {
            open: pipes.into(),
            closed: SetOnce::new_with((pipes == 0).then_some(())),
            over: SetOnce::new(),
            bytes: Cell::new(0),
            sending: Cell::new(0),
        }
    }

    /// Nothing more will be read from one of the pipes.
    pub fn note_closed(&self) {
        self.open.set(self.open.get().saturating_sub(1));
        if self.open.get() == 0 {
            let _ = self.closed.set(());
        }
    }

    /// Runs `send`, which passes on `length` bytes.
    pub async fn note_sending<T>(&self, length: usize, send: impl Future<Output = T>) -> T {
        self.bytes.set(self.bytes.get() + length);
        self.sending.set(self.sending.get() + 1);
        let sent = send.await;
        self.sending.set(self.sending.get() - 1);
        sent
    }

    /// Waits, from the exit on, for as long as more of the command's output can be expected.
    pub async fn settle(&self, process_tree: &ProcessTree, clock: &Clock) {
        tokio::select! {
            biased;
            _ = self.closed.wait() => {}
            () = self.fall_quiet(process_tree, clock) => {}
        }
    }

    async fn fall_quiet(&self, process_tree: &ProcessTree, clock: &Clock) {
        let at_exit = self.bytes.get();
        let mut waited = Duration::ZERO;
        let mut was_held_up = self.sending.get() > 0;
        while waited < LONGEST {
            let before = self.bytes.get();
            clock.sleep(QUIET).await;
            let is_held_up = self.sending.get() > 0;
            if !is_held_up
                && !was_held_up
                && self.bytes.get() == before
                && !process_tree.may_write()
            {
                return;
            }
            if !is_held_up || self.bytes.get() - at_exit > BACKLOG {
                waited += QUIET;
            }
            was_held_up = is_held_up;
        }
    }

    /// Lets the pipes give what they hold, and no more.
    pub fn end(&self) {
        let _ = self.over.set(());
    }

    /// Completes at [`end`](Self::end).
    pub async fn ended(&self) {
        self.over.wait().await;
    }
}
