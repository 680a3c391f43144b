//! The roles that run beside a sandbox, on the host or on another machine. `launch` and `remote`
//! start a `shim`; no other uses another.

pub mod apply;
pub mod gateway;
pub mod launch;
pub mod remote;
mod shim;
pub mod subprocess;
