//! What a sandbox can reach of the network.
//!
//! Each connection is judged and made on the host, by a gateway: a process that lives as long as the guest
//! does, so that it needs no caller.

pub(crate) mod gateway;
mod trust;

pub(crate) use trust::trust;
