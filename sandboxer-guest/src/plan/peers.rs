//! What the host asks of the role `peers`, which links a service of a group to those that it may reach.
//!
//! Its stdin is one [`Links`] in JSON.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use super::gateway::NetworkNamespace;

/// A service whose guest has just started, and its peers that run.
#[derive(Debug, Serialize, Deserialize)]
pub struct Links {
    /// Its place in the group, from 0.
    pub number: u32,
    /// Its guest's.
    pub network: NetworkNamespace,
    /// Its address on each of its networks.
    pub addresses: Vec<Ipv4Addr>,
    /// Each peer, with the network of its guest.
    pub peers: Vec<(Peer, NetworkNamespace)>,
}

/// Another service, as one that shares a network with it sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Peer {
    /// Its place in the group.
    pub number: u32,
    /// For each network that they share: the service's own address, and the peer's.
    pub addresses: Vec<[Ipv4Addr; 2]>,
}
