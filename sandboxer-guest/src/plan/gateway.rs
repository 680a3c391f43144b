//! What the host asks of a gateway, the process that makes a sandbox's connections.
//!
//! A connection to its [`SOCKET`] carries one [`Call`] and then its answer, each in postcard and ended by
//! a shutdown. The protocol's [`VERSION`](crate::wire::VERSION) covers them.

use std::net::Ipv4Addr;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::egress::Destination;
use crate::error::{Context, Fault};

/// The gateway's socket, in the sandbox's folder.
pub const SOCKET: &str = "gateway.sock";

/// The gateway as the sandbox sees it: its router and its name server. RFC 7335 keeps this block for
/// links within one machine, so it hides no server.
pub const ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 1);

/// What makes [`ADDRESS`] a sandbox's name server.
pub const RESOLV_CONF: &str = "nameserver 192.0.0.1\noptions edns0\n";

/// The network namespace of a guest on this machine.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct NetworkNamespace {
    /// The guest.
    pub pid: u32,
    /// Tells the namespace from that of a later process with the same pid.
    pub inode: u64,
}

/// A request to a gateway. Each answer is a `Result` with a [`Fault`].
#[derive(Serialize, Deserialize)]
pub enum Call {
    /// Gives this network an interface, unless that has been tried. It must come before any settings that
    /// allow something. Without it, the only way out is the HTTP proxy.
    Attach(NetworkNamespace),
    /// Replaces the settings, and ends the connections that they forbid. The guest must have been claimed.
    /// Until the first of these, the gateway ends with the connection on its stdin.
    Configure(Settings),
    /// Asks what was refused within this much time. The answer is a sentence for each.
    Refusals(Duration),
}

/// What a sandbox may reach.
#[derive(Default, Serialize, Deserialize)]
pub struct Settings {
    /// What it reaches through the interface and the proxy.
    pub mode: Mode,
    /// The entries of `network.allow`.
    pub allow: Vec<String>,
    /// The ports of the host's loopback that appear on the sandbox's.
    pub host_ports: Vec<u16>,
    /// The names and addresses of its group's services, which it reaches with no proxy.
    pub peers: Vec<String>,
    /// The proxy that leads out of the host.
    pub upstream: Option<Upstream>,
}

/// The modes that a gateway enforces.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Mode {
    #[default]
    None,
    Allowlist,
    Internet,
}

/// An HTTP proxy outside the sandbox. It has no `Debug`, since it may hold a password.
#[derive(Clone, Serialize, Deserialize)]
pub struct Upstream {
    /// Where it listens.
    pub address: Destination,
    /// The value of `Proxy-Authorization`.
    pub authorization: Option<String>,
    /// Entries, spelt as in `network.allow`, for what is reached without it.
    pub direct: Vec<String>,
}

/// Sends a call or an answer, and ends this direction.
pub async fn send(
    writer: &mut (impl AsyncWrite + Unpin),
    value: &impl Serialize,
) -> Result<(), Fault> {
    let bytes = postcard::to_stdvec(value).map_err(|error| Fault::lost(error.to_string()))?;
    let sent = writer.write_all(&bytes).await.and(writer.shutdown().await);
    sent.map_err(|_| Fault::lost("the gateway's connection has ended"))
}

/// Reads what [`send`] sent.
pub async fn receive<T: DeserializeOwned>(
    reader: &mut (impl AsyncRead + Unpin),
) -> Result<T, Fault> {
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).await.context(|| "cannot hear the gateway")?;
    postcard::from_bytes(&bytes).map_err(|_| Fault::lost("the gateway's connection has ended"))
}
