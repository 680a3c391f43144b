//! The one error type.

use std::{fmt, io};

use sandboxer_guest::error::{Fault, FaultKind};
use serde::Serialize;

/// The result of every call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// How much of a message from the guest is kept.
const MAX_GUEST_MESSAGE: usize = 8 << 10;

super::words! {
    /// The kind of an [`Error`]. The first eight are refusals, after which nothing has run.
    ErrorCode {
        /// The request's identity is not the sandbox's.
        IdentityMismatch,
        /// The token is missing or wrong.
        Unauthenticated,
        /// The member may not do this.
        NotGranted,
        /// The sandbox is not yet, or no longer, running.
        NotReady,
        /// The sandbox has passed its expiry.
        Expired,
        /// The sandbox is running as many commands as it may.
        Busy,
        /// The backend or the host cannot do, or cannot enforce, what was asked.
        Unsupported,
        /// A route is not in the catalog, or a variable's name looks like a credential's.
        CredentialRefused,

        /// The request makes no sense.
        InvalidRequest,
        /// The profile cannot be found or read, or holds a wrong key or value.
        InvalidProfile,
        /// A stated limit was passed.
        TooLarge,
        /// The name is taken.
        AlreadyExists,
        /// Something changed in the meantime.
        Conflict,
        /// No sandbox has this id.
        SandboxNotFound,
        /// No snapshot has this id or label.
        SnapshotNotFound,
        /// No image has this name, here or in its registry.
        ImageNotFound,
        /// No background process has this id.
        ProcessNotFound,
        /// The sandbox has no such account.
        UserNotFound,

        /// The command's program, or its interpreter, is not in the sandbox.
        ProgramNotFound,
        /// A file or folder does not exist.
        FileNotFound,
        /// A file may not be read, written or run.
        PermissionDenied,
        /// A folder is where a file was expected.
        IsADirectory,
        /// A file is where a folder was expected.
        NotADirectory,
        /// A pipe, a socket or a device is where a file was expected.
        NotAFile,
        /// A command of the profile's `setup` failed, or a service of a group did not come up.
        SetupFailed,
        /// A step of a build failed, or its Dockerfile cannot be followed.
        BuildFailed,
        /// A command did not exit with 0, or its output was cut. Only [`ExecResult::check`](crate::ExecResult::check) says so.
        CommandFailed,
        /// A wait ran out. What was waited for goes on.
        WaitTimeout,
        /// A disk or a quota is full.
        NoSpace,
        /// Any other failure to read or write.
        Io,

        /// The backend cannot work on this host.
        BackendUnavailable,
        /// The backend could work, and this time did not.
        BackendFailed,
        /// The guest was lost in the middle of a request, which may or may not have run.
        ConnectionLost,
        /// Descriptors, processes or memory ran out.
        ResourceExhausted,
        /// A file in the state directory, or that of a snapshot, is damaged.
        StateCorrupt,
        /// A file in the state directory, or that of a snapshot, was written by a later release.
        StateTooNew,
        /// The caller cancelled the call.
        Cancelled,
        /// A bug in sandboxer.
        Internal,
    }
}

/// A stable code, a sentence that names the cause, and a hint where there is a fix.
#[derive(Debug, Serialize, thiserror::Error)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[error("{message}")]
pub struct Error {
    code: ErrorCode,
    message: String,
    hint: Option<String>,
    #[serde(skip)]
    source: Option<Box<dyn std::error::Error + Send + Sync>>,
}

/// How much of a message is kept at each end. It may quote a name of any length, and gives the cause last.
const MESSAGE_END: usize = 32 << 10;

fn shortened(mut message: String) -> String {
    if message.len() > 2 * MESSAGE_END {
        let boundary = |from| (from..).find(|at| message.is_char_boundary(*at)).unwrap_or(from);
        let middle = boundary(MESSAGE_END)..boundary(message.len() - MESSAGE_END);
        message.replace_range(middle, "...");
    }
    message
}

impl Error {
    /// An error with no hint.
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Self { code, message: shortened(message.into()), hint: None, source: None }
    }

    /// Adds the fix.
    #[must_use]
    pub fn with_hint(mut self, hint: impl Into<String>) -> Self {
        self.hint = Some(hint.into());
        self
    }

    /// Adds the error that led to this one.
    #[must_use]
    pub fn with_source(
        mut self,
        source: impl Into<Box<dyn std::error::Error + Send + Sync>>,
    ) -> Self {
        self.source = Some(source.into());
        self
    }

    /// What a program can branch on.
    pub fn code(&self) -> ErrorCode {
        self.code
    }

    /// The cause.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// The fix, where one is known.
    pub fn hint(&self) -> Option<&str> {
        self.hint.as_deref()
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::InvalidRequest, message)
    }

    /// `action`, which reads like `cannot read "x"`, failed with `error`.
    pub(crate) fn os(action: impl fmt::Display, error: impl Into<io::Error>) -> Self {
        Fault::os(action, error).into()
    }

    /// This error, with its message reworded as the cause of `what`.
    pub(crate) fn because(self, what: &str) -> Self {
        let code = self.code();
        self.reword(code, |cause| format!("{what}: {cause}"))
    }

    /// This error with another code and message. Its hint and source stay.
    pub(crate) fn reword(self, code: ErrorCode, message: impl FnOnce(&str) -> String) -> Self {
        Self { code, message: message(&self.message), ..self }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::os("an operation failed", error)
    }
}

#[doc(hidden)]
impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        let code = match fault.kind {
            FaultKind::Lost => ErrorCode::ConnectionLost,
            FaultKind::Unclaimed => ErrorCode::NotReady,
            FaultKind::NotGranted => ErrorCode::NotGranted,
            FaultKind::Unsupported => ErrorCode::Unsupported,
            FaultKind::ProcessNotFound => ErrorCode::ProcessNotFound,
            FaultKind::WaitTimeout => ErrorCode::WaitTimeout,
            FaultKind::Busy => ErrorCode::Busy,
            FaultKind::Invalid => ErrorCode::InvalidRequest,
            FaultKind::TooLarge => ErrorCode::TooLarge,
            FaultKind::AlreadyExists => ErrorCode::AlreadyExists,
            FaultKind::Conflict => ErrorCode::Conflict,
            FaultKind::ProgramNotFound => ErrorCode::ProgramNotFound,
            FaultKind::UserNotFound => ErrorCode::UserNotFound,
            FaultKind::NotFound => ErrorCode::FileNotFound,
            FaultKind::PermissionDenied => ErrorCode::PermissionDenied,
            FaultKind::IsADirectory => ErrorCode::IsADirectory,
            FaultKind::NotADirectory => ErrorCode::NotADirectory,
            FaultKind::NotAFile => ErrorCode::NotAFile,
            FaultKind::NoSpace => ErrorCode::NoSpace,
            FaultKind::Exhausted => ErrorCode::ResourceExhausted,
            FaultKind::Io => ErrorCode::Io,
            FaultKind::Cancelled => ErrorCode::Cancelled,
        };
        let error = Self::new(code, printable(&fault.message));
        match code {
            ErrorCode::Busy => error.with_hint(
                "wait for it, or set exec.when_busy = \"wait\" or a higher exec.max_concurrent in the profile",
            ),
            _ => error,
        }
    }
}

/// Text from inside a sandbox, made safe for a terminal or a log.
pub(crate) fn printable(text: &str) -> String {
    let mut safe = String::new();
    for c in text.chars().take(MAX_GUEST_MESSAGE) {
        if c.is_control() { safe.extend(c.escape_default()) } else { safe.push(c) }
    }
    safe
}

/// The refusal of something that a backend cannot do.
pub(crate) fn unsupported(backend: &str, what: &str) -> Error {
    Error::new(ErrorCode::Unsupported, format!("the {backend} backend cannot {what}"))
}
