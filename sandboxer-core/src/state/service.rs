//! What a sandbox is to its group.

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;

use sandboxer_guest::plan::launch::Volume;
use sandboxer_guest::plan::peers::Peer;
use sandboxer_guest::wire::Restart;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Service {
    /// The group's id.
    pub group: String,
    pub name: String,
    /// Its place in the group, from 0.
    pub number: u32,
    pub hostname: String,
    /// Its address on each of its networks.
    pub addresses: Vec<Ipv4Addr>,
    /// The services that share a network with it.
    pub peers: Vec<Peer>,
    /// Each name that it knows, with its address.
    pub hosts: Vec<(String, IpAddr)>,
    /// Each comes before those that are mounted in it.
    pub volumes: Vec<Volume>,
    /// The volumes that no other service has, which are plain folders of its own root.
    pub folders: Vec<String>,
    pub command: CommandOptions,
}

/// How a service's command is started.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct CommandOptions {
    pub cwd: PathBuf,
    pub has_stdin: bool,
    pub has_terminal: bool,
    pub restart: Restart,
}

impl Service {
    /// The names and addresses that it reaches with no gateway.
    pub fn peer_names(&self) -> Vec<String> {
        let addresses =
            self.peers.iter().flat_map(|peer| &peer.addresses).map(|[_, theirs]| theirs);
        let addresses: Vec<_> =
            addresses.chain(&self.addresses).map(|it| IpAddr::from(*it)).collect();
        let hosts = self
            .hosts
            .iter()
            .filter(|(_, address)| address.is_loopback() || addresses.contains(address));
        hosts.map(|(name, _)| name.clone()).chain(addresses.iter().map(IpAddr::to_string)).collect()
    }
}
