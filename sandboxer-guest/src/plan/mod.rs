//! What the host asks of the program's helper roles, and the names that both sides must agree on.

pub mod apply;
pub mod egress;
pub mod gateway;
pub mod ids;
pub mod launch;
pub mod layers;
pub mod peers;
pub mod remote;
pub mod subprocess;
mod transaction;

/// Where an isolated sandbox has its workspace.
pub const WORKDIR: &str = "/workspace";
/// The guest's executable in a container. It lies in the root, so that no link or mount of the image's is
/// on the way to it.
pub const CONTAINER_GUEST: &str = "/.sandboxer-guest";
