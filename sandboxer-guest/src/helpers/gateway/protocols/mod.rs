//! What the gateway reads of a workload's bytes. Nothing here touches a network.

pub mod dns;
pub mod http;
pub mod inspect;
pub mod login;
pub mod packet;
mod tls;
