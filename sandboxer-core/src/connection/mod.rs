//! The host's end of the guest protocol.

mod channel;
pub mod exec;
mod pause;
mod shortcut;
mod transport;

pub(crate) use channel::{Channel, IDLE_TIMEOUT, Lease, within};
pub(crate) use pause::Pause;
pub use transport::Transport;
