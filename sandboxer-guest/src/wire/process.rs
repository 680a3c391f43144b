//! What is said about background processes. As in [`message`](super::message), position counts.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Exec;

/// The most of each stream that a guest keeps for one process.
pub const MAX_RING: usize = 16 << 20;

/// The size of a terminal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Size {
    pub rows: u16,
    pub cols: u16,
}

/// A process to start in the background.
#[derive(Debug, Serialize, Deserialize)]
pub struct Spawn {
    /// What to run.
    pub exec: Exec,
    /// Gives it a terminal for all three streams.
    pub pty: Option<Size>,
    /// How much of each stream is kept.
    pub ring: u32,
    /// Ties it to the stream of this request: it ends with that, and its output waits for its starter.
    pub attached: bool,
    /// When it is started again, under a new number.
    pub restart: Restart,
}

/// When a process that has exited by itself is started again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Restart {
    #[default]
    Never,
    /// At most this many times.
    OnFailure(u32),
    Always,
}

impl Restart {
    /// Whether another start follows an exit, after this many restarts.
    pub fn follows(self, has_failed: bool, restarts: u32) -> bool {
        match self {
            Self::Never => false,
            Self::OnFailure(most) => has_failed && restarts < most,
            Self::Always => true,
        }
    }
}

/// What to do to a background process, and how the exchange goes.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum ProcessAction {
    /// Guest: `Process`.
    Describe,
    /// Host: `Data`, then `Done`. Guest: `Done`, once the process's stdin has taken it all.
    Write,
    /// Guest: `Done`.
    CloseStdin,
    /// Guest: `Done`.
    Resize(Size),
    /// Guest: `Done`.
    Signal(u8),
    /// Guest, once there is output past `from` or the process has ended: `Lost` if some is no longer
    /// kept; one `Data` unless that was all; `Done`. `by_starter` frees all before `from`.
    Read { stderr: bool, from: u64, max_bytes: u32, timeout: Option<Duration>, by_starter: bool },
    /// Guest, once it has ended: for each stream its first bytes, `Lost` and its last bytes; `Exited`.
    Result { timeout: Option<Duration> },
}

/// A background process.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct ProcessInfo {
    pub number: u64,
    /// As text, and cut short if it is long.
    pub argv: Vec<String>,
    pub pid: u32,
    pub member: Option<String>,
    pub pty: Option<Size>,
    pub ring: u32,
    pub attached: bool,
    pub running: bool,
}
