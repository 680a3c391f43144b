//! What the host and the `subprocess` role agree on. That role runs one program of this machine, such
//! as an engine's command line, for a host that cannot safely be its parent.
//!
//! The host may ignore `SIGCHLD`, and so never learn an exit status; it may be killed, and so not
//! hold a deadline; and it may have signals, descriptors and a terminal that the program must not
//! inherit. The command line is `subprocess MODE LIMIT_SECONDS PROGRAM ARG...`.

/// The mode in which the program is killed once nobody reads its stderr.
pub const CANCELLABLE: &str = "cancellable";
/// The mode in which the program finishes even if the host has gone.
pub const UNCANCELLABLE: &str = "uncancellable";

/// Comes on stderr after all that the program wrote. Then follow an exit code (128 + N for a
/// signal) or [`TIMED_OUT`], and a newline.
pub const TRAILER: &[u8] = b"\0subprocess ";
/// The program was killed at its limit.
pub const TIMED_OUT: &str = "timed_out";
