//! What a sandbox's loopback shows of the host: the allowlist's proxy, and `host_ports`.
//!
//! The guest only listens. Each connection is judged and made on the host, by a process that lives as
//! long as the guest does, so that it needs no caller.

use crate::Result;
use crate::host::Tool;
use crate::profile::NetworkMode;
use crate::state::{Record, StateDir};

const PROXY_PORT: u16 = 3128;
const NOT_PROXIED: &str = "localhost,127.0.0.1,::1";

/// The ports on a sandbox's loopback that lead to the host. The default has none.
#[derive(Default)]
pub(crate) struct Gateway {
    proxy_port: Option<u16>,
    host_ports: Vec<u16>,
}

impl Gateway {
    /// The gateway for the sandbox's present network. On the host's own loopback, no port needs relaying.
    pub fn of(record: &Record) -> Self {
        let mut host_ports = record.profile.network.host_ports.clone();
        host_ports.retain(|_| !record.shares_loopback);
        host_ports.sort();
        host_ports.dedup();
        let proxy_port = (PROXY_PORT..).find(|port| !host_ports.contains(port));
        Self {
            proxy_port: proxy_port.filter(|_| record.enforced.network == NetworkMode::Allowlist),
            host_ports,
        }
    }

    pub fn ports(&self) -> Vec<u16> {
        self.proxy_port.into_iter().chain(self.host_ports.clone()).collect()
    }

    /// The variables that name the proxy, in both cases, since programs differ in which they read.
    pub fn variables(&self) -> Vec<(String, String)> {
        let Some(port) = self.proxy_port else { return Vec::new() };
        let url = &*format!("http://127.0.0.1:{port}");
        let both_cases = |(name, value): (&str, &str)| {
            [name.into(), name.to_uppercase()].map(|name| (name, value.into()))
        };
        let usual = [("http_proxy", url), ("https_proxy", url), ("no_proxy", NOT_PROXIED)]
            .into_iter()
            .flat_map(both_cases);
        usual.chain([("NODE_USE_ENV_PROXY".into(), "1".into())]).collect()
    }

    /// Starts the gateway's process, for a guest that has been claimed with [`ports`](Self::ports).
    pub async fn open(&self, state: &StateDir, record: &Record) -> Result<()> {
        if self.ports().is_empty() {
            return Ok(());
        }
        let guest = state.guest()?;
        let tool = Tool { program: guest.clone(), guest, env: Vec::new() };
        let list = |ports: &[u16]| ports.iter().map(u16::to_string).collect::<Vec<_>>().join(",");
        let args = [
            "gateway".into(),
            state.folder(record.id.clone()).path().to_string_lossy().into(),
            list(self.proxy_port.as_slice()),
            list(&self.host_ports),
        ];
        tool.subprocess(args.iter().chain(&record.profile.network.allow)).run().await.map(drop)
    }
}
