//! What a workload asks to reach, and the entries of `network.allow`. Nothing here touches a network.

mod address;
mod destination;
mod rule;

pub use address::is_public;
pub use destination::{Destination, Host};
pub use rule::Rule;

/// The ports of an entry that names none.
pub const DEFAULT_PORTS: [u16; 2] = [80, 443];
