//! The roles that run beside a sandbox, on the host or on another machine. `launch` and `remote`
//! start a `shim`, and `layers` enters an image as `launch` does; no other uses another.

pub mod apply;
pub mod gateway;
pub mod launch;
pub mod layers;
pub mod peers;
pub mod remote;
mod shim;
pub mod subprocess;
