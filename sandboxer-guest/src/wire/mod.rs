//! The protocol between host and guest, over any reliable byte stream.
//!
//! After a versioned greeting, the stream carries frames. The host opens one [`Stream`] for each
//! [`Request`]; both ends then send [`Item`]s on it until one of them closes it. Each direction of
//! each stream has its own window, so a slow reader holds up nothing but its own stream.
//!
//! The guest never opens a stream, and whatever it sends is bounded: the host need not trust it.

pub(crate) mod buffer;
pub(crate) mod bypass;
mod connection;
mod entry;
mod frame;
mod greeting;
mod message;
mod process;
mod stream;
#[cfg(test)]
mod tests;
pub mod tunnel;

pub use connection::{Client, Server, widen};
pub use entry::{Entry, Mtime, Query};
pub use frame::{MAX_CHUNK, MAX_REQUEST};
pub use message::{
    Claim, Ending, Exec, Exit, FileAction, FileCall, FileInfo, FileKind, FolderInfo, Folders, Item,
    Listen, Message, PAUSE_LEASE, Probe, Reached, Request, SYSTEM_BUNDLES, Trust, WorkloadUser,
};
pub use process::{MAX_RING, ProcessAction, ProcessInfo, Restart, Size, Spawn};
pub use stream::Stream;

/// The version of the protocol. Both ends must speak the same one.
pub const VERSION: u16 = 2;
