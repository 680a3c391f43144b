//! What a sandbox can reach of the network.

mod gateway;

pub(crate) use gateway::Gateway;
