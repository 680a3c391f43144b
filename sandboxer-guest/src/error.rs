//! What can go wrong, in a form that crosses the wire.

use std::{fmt, io};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

/// A failure, with a sentence that names its cause.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fault {
    /// What a caller can branch on.
    pub kind: FaultKind,
    /// What a person can act on.
    pub message: String,
}

/// The kinds of [`Fault`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum FaultKind {
    /// The stream or its connection ended early, or the peer broke the protocol.
    Lost,
    /// No host has claimed this guest: it is not the one that the sandbox started with.
    Unclaimed,
    NotGranted,
    Busy,
    Invalid,
    TooLarge,
    AlreadyExists,
    Conflict,
    ProgramNotFound,
    ProcessNotFound,
    UserNotFound,
    NotFound,
    PermissionDenied,
    IsADirectory,
    NotADirectory,
    NotAFile,
    WaitTimeout,
    Unsupported,
    NoSpace,
    Exhausted,
    Io,
    /// The request was given up before it had changed anything.
    Cancelled,
}

impl Fault {
    /// A fault of `kind`.
    pub fn new(kind: FaultKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// The peer is gone or makes no sense.
    pub fn lost(message: impl Into<String>) -> Self {
        Self::new(FaultKind::Lost, message)
    }

    /// See [`FaultKind::Cancelled`].
    pub fn cancelled() -> Self {
        Self::new(FaultKind::Cancelled, "the call was cancelled, and changed nothing")
    }

    /// `action` failed with `error`.
    pub fn os(action: impl fmt::Display, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        let kind = Errno::from_io_error(&error).map_or(FaultKind::Io, FaultKind::from);
        let text = error.to_string();
        let mut cause = text.split(" (os error").next().unwrap_or_default().to_owned();
        if let Some(initial) = cause.get_mut(..1) {
            initial.make_ascii_lowercase();
        }
        Self::new(kind, format!("{action}: {cause}"))
    }
}

impl From<Errno> for FaultKind {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::NOENT => Self::NotFound,
            Errno::ACCESS | Errno::PERM | Errno::ROFS => Self::PermissionDenied,
            Errno::ISDIR => Self::IsADirectory,
            Errno::NOTDIR => Self::NotADirectory,
            Errno::EXIST | Errno::ADDRINUSE => Self::AlreadyExists,
            Errno::NOSPC | Errno::DQUOT => Self::NoSpace,
            Errno::TOOBIG | Errno::FBIG => Self::TooLarge,
            Errno::NAMETOOLONG => Self::Invalid,
            Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::AGAIN => Self::Exhausted,
            _ => Self::Io,
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Fault {}

/// Turns an error of the system into a [`Fault`] that says what was being done.
pub trait Context<T> {
    /// `action` reads like `cannot read "notes.txt"`.
    fn context<A: fmt::Display>(self, action: impl FnOnce() -> A) -> Result<T, Fault>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context<A: fmt::Display>(self, action: impl FnOnce() -> A) -> Result<T, Fault> {
        self.map_err(|error| Fault::os(action(), error))
    }
}
