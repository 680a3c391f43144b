//! Stateful, isolated places for an agent to run commands.
//!
//! ```
//! use sandboxer_core::Sandbox;
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> sandboxer_core::Result<()> {
//! # let (project, state) = (tempfile::tempdir()?, tempfile::tempdir()?);
//! let sandbox = Sandbox::create()
//! #   .state_dir(state.path())
//!     .repo(&project)
//!     .await?;
//! sandbox.write_file("hello.sh", "echo $((6 * 7))").await?;
//! let result = sandbox.exec(["sh", "hello.sh"]).await?;
//! assert_eq!(result.stdout_text(), "42\n");
//! sandbox.destroy().await
//! # }
//! ```
//!
//! A [`Sandbox`] is a handle for working inside one sandbox. A [`Broker`] is the operator's view of
//! all sandboxes in a state directory. To add a kind of sandbox, implement [`backend::Backend`].
//!
//! Calls that take options return a builder, which is sent by awaiting it. Everything runs on the
//! caller's Tokio runtime, which needs its I/O and time drivers. Dropping a future cancels the call,
//! and the handle's next call waits until that is settled; [`cancellable`] also tells how it ended.
//!
//! What these pages show keeps working in later releases. Hidden items are for sandboxer's own crates.

mod apply;
pub mod backend;
mod broker;
mod cancel;
mod changes;
mod channel;
#[cfg(feature = "embed")]
#[doc(hidden)]
pub mod embed;
mod error;
pub mod frames;
mod gateway;
mod id;
mod identity;
mod lossy;
mod per_process;
pub mod profile;
mod progress;
mod sandbox;
mod shortcut;
mod snapshot;
mod state;
mod status;
mod units;
mod workspace;

pub use apply::{Apply, ApplyReport, Undo};
pub use broker::{
    Broker, BrokerBuilder, Create, Diagnosis, Doctor, Export, Gc, GcFailure, GcReport, Import,
    List, Spared,
};
pub use cancel::cancellable;
#[doc(hidden)]
pub use changes::LineCounts;
pub use changes::{Branch, Change, ChangeKind, Diff};
pub use error::{Error, ErrorCode, Result};
pub use id::SandboxId;
pub use identity::Identity;
/// The type of every point in time here.
pub use jiff::Timestamp;
pub use progress::Progress;
pub use sandbox::{
    Chunk, Compare, Exec, ExecResult, FileInfo, FileKind, Fork, Forward, Grant, ListDir, Member,
    OpenForward, Outcome, OutputStream, Process, ProcessInfo, Read, ReadFile, Remove, Rollback,
    Sandbox, Spawn, Stat, TakeSnapshot, Transfer, TransferReport, Wait, WriteFile,
};
/// For overrides, and the other places that take any JSON.
pub use serde_json;
pub use snapshot::{SnapKind, Snapshot};
pub use state::AuditEntry;
pub use status::{
    Enforced, Execution, ExecutionMode, Reachability, ReachabilityReport, State, Status,
    build_reachability_report,
};
pub use units::{parse_duration, parse_size};

/// What awaiting a builder makes of it.
type BoxFuture<'a, T> = std::pin::Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// Makes a builder awaitable through its `send` method.
macro_rules! awaitable {
    ($builder:ident => $output:ty) => {
        impl<'a> IntoFuture for $builder<'a> {
            type Output = $crate::Result<$output>;
            type IntoFuture = $crate::BoxFuture<'a, Self::Output>;

            fn into_future(self) -> Self::IntoFuture {
                Box::pin(self.send())
            }
        }
    };
}
use awaitable;

/// Declares an enum whose variants each have one stable word, in JSON and for display alike.
macro_rules! words {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $word:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
        #[non_exhaustive]
        pub enum $name { $($(#[$doc])* #[serde(rename = $word)] $variant,)* }

        impl $name {
            /// The word for it, as in JSON.
            pub fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $word,)* }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::Error;

            fn from_str(word: &str) -> $crate::Result<Self> {
                match word {
                    $($word => Ok(Self::$variant),)*
                    _ => Err($crate::Error::new(
                        $crate::ErrorCode::InvalidRequest,
                        format!("{word:?} is not one of {}", [$($word),*].join(", ")),
                    )),
                }
            }
        }
    };
}
use words;
