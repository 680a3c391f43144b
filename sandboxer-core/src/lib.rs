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

// `docs/architecture.md` says what each room is for, and which others it may use.
mod apply;
pub mod backend;
mod backends;
mod broker;
mod build;
mod changes;
mod compose;
mod connection;
#[cfg(feature = "embed")]
#[doc(hidden)]
pub mod embed;
pub mod frames;
mod group;
mod host;
mod image;
mod lifecycle;
mod model;
mod network;
pub mod profile;
mod sandbox;
mod snapshot;
mod state;
mod task;
mod workspace;

pub use apply::{Apply, ApplyReport, Undo};
pub use broker::{
    Audit, Broker, BrokerBuilder, BuildImage, Create, Diagnosis, Doctor, Export, ExportImage, Fork,
    Gc, GcFailure, GcReport, Import, ImportImage, List, PruneImages, PullImage, Spared,
};
#[doc(hidden)]
pub use changes::LineCounts;
pub use changes::{Branch, Change, ChangeKind, Diff};
pub use group::{Group, GroupStatus, Up};
pub use image::Image;
/// The type of every point in time here.
pub use jiff::Timestamp;
#[doc(hidden)]
pub use model::options;
pub use model::{
    Enforced, Error, ErrorCode, ExecResult, Execution, ExecutionMode, Identity, Member, Outcome,
    OutputStream, Progress, Reachability, ReachabilityReport, Result, SandboxId, State, Status,
    build_reachability_report, parse_duration, parse_size,
};
pub use sandbox::{
    Chunk, Compare, Exec, Fetch, FileInfo, FileKind, Forward, Grant, ListDir, OpenForward,
    OpenShell, Process, ProcessInfo, Read, ReadFile, Remove, Resume, Rollback, Run, Sandbox,
    SetNetwork, Shell, Spawn, Stat, SyncRepo, SyncReport, TakeSnapshot, Transfer, TransferReport,
    Wait, WriteFile,
};
/// For overrides, and the other places that take any JSON.
pub use serde_json;
pub use snapshot::{SnapKind, Snapshot};
pub use state::{AuditEntries, AuditEntry};
pub use task::cancellable;
