//! Joining this terminal to one inside, as `ssh` does.

use std::io::{self, Write};

use rustix::stdio::{stdin, stdout};
use rustix::termios::{self, OptionalActions, Termios};
use sandboxer_core::{ExecResult, Process, Result};
use tokio::io::AsyncReadExt;
use tokio::signal::unix::{SignalKind, signal};

use crate::terminal::process_output;
use crate::terminal::signals::Signals;

const DEFAULT_SIZE: (u16, u16) = (24, 80);

/// Undoes what a full-screen program has set and had no chance to: the other screen, a hidden cursor,
/// mouse reports, bracketed paste and colours.
const PLAIN: &str = "\x1b[?1047l\x1b[?25h\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1004l\x1b[?1006l\x1b[?2004l\x1b[0m\r\n";

/// This terminal's rows and columns.
pub fn size() -> (u16, u16) {
    let size = termios::tcgetwinsize(stdin()).or_else(|_| termios::tcgetwinsize(stdout()));
    size.map(|size| (size.ws_row, size.ws_col))
        .ok()
        .filter(|(rows, cols)| *rows > 0 && *cols > 0)
        .unwrap_or(DEFAULT_SIZE)
}

/// Raw mode, until it is dropped.
struct Raw {
    before: Termios,
    was_cut_short: bool,
}

impl Raw {
    /// `None` if stdin is no terminal.
    fn enter() -> Option<Self> {
        let before = termios::tcgetattr(stdin()).ok()?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(stdin(), OptionalActions::Drain, &raw).ok()?;
        Some(Self { before, was_cut_short: true })
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        if self.was_cut_short && termios::isatty(stdout()) {
            let _ = io::stdout().write_all(PLAIN.as_bytes()).and_then(|()| io::stdout().flush());
        }
        let _ = termios::tcsetattr(stdin(), OptionalActions::Now, &self.before);
    }
}

/// Passes on keys, output and the window's size until the process ends. `None` if a signal came first,
/// or the user left. `is_ours` says that the end of our stdin is the end of the process's.
pub async fn join(
    process: &Process,
    is_ours: bool,
    signals: &mut Signals,
) -> Result<Option<ExecResult>> {
    let mut resized = signal(SignalKind::window_change())?;
    let mut quit = signal(SignalKind::quit())?;
    let has_terminal = process.info().pty.is_some();
    let mut raw = has_terminal.then(Raw::enter).flatten();
    let is_raw = raw.is_some();

    let follow_the_window = async {
        while is_raw && process.resize(size().0, size().1).await.is_ok() {
            resized.recv().await;
        }
        std::future::pending().await
    };
    let type_keys = async {
        let (mut keys, mut escape) = ([0; 16 << 10], Escape::LineStart);
        let mut stdin = tokio::io::stdin();
        while let Ok(length @ 1..) = stdin.read(&mut keys).await {
            let Some(keys) =
                (if is_raw { escape.filter(&keys[..length]) } else { Some(keys[..length].into()) })
            else {
                return;
            };
            // Why it failed shows in the output's end.
            if process.write(keys).await.is_err() {
                break;
            }
        }
        if is_ours {
            let _ = process.close_stdin().await;
        }
        std::future::pending().await
    };
    let show = async {
        process_output::follow(process).await?;
        process.wait().await
    };
    let result = tokio::select! {
        result = show => Some(result?),
        () = type_keys => None,
        () = follow_the_window => None,
        () = signals.arrival() => None,
        _ = quit.recv() => None,
    };
    if let Some(raw) = &mut raw {
        raw.was_cut_short = result.as_ref().is_none_or(|it| it.exit_code.is_none());
    }
    Ok(result)
}

/// `~.` at the start of a line leaves, and `~~` there is one `~`.
#[derive(Clone, Copy)]
enum Escape {
    LineStart,
    Tilde,
    Elsewhere,
}

impl Escape {
    /// What to pass on. `None` to leave.
    fn filter(&mut self, keys: &[u8]) -> Option<Vec<u8>> {
        let mut passed = Vec::new();
        for &key in keys {
            match (*self, key) {
                (Self::LineStart, b'~') => {
                    *self = Self::Tilde;
                    continue;
                }
                (Self::Tilde, b'.') => return None,
                (Self::Tilde, b'~') | (Self::LineStart | Self::Elsewhere, _) => passed.push(key),
                (Self::Tilde, _) => passed.extend([b'~', key]),
            }
            *self = if matches!(key, b'\r' | b'\n') { Self::LineStart } else { Self::Elsewhere };
        }
        Some(passed)
    }
}

#[test]
fn only_a_tilde_that_starts_a_line_is_special() {
    let mut escape = Escape::LineStart;
    assert_eq!(escape.filter(b"~/a ~.\r~~.\r~").unwrap(), b"~/a ~.\r~.\r");
    assert_eq!(escape.filter(b"."), None);
}
