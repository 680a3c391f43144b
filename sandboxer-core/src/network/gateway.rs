//! The calls to a sandbox's gateway.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::time::Duration;

use sandboxer_guest::error::{Context, Fault};
use sandboxer_guest::plan::gateway::{self, Call, Mode, NetworkNamespace, SOCKET, Settings};
use serde::de::DeserializeOwned;
use tokio::net::UnixStream;
use tokio::time::timeout;

use crate::profile::NetworkMode;
use crate::state::{Folder, Record};
use crate::{Error, ErrorCode, Result};

/// It waits for the guest, which may be on another machine.
const CONFIGURE_LIMIT: Duration = Duration::from_secs(60);
/// A command's result waits for this.
const REFUSALS_LIMIT: Duration = Duration::from_secs(1);

/// What the gateway is to enforce of the sandbox's present network.
pub fn settings(record: &Record) -> Result<Settings> {
    let network = &record.profile.network;
    let mode = match record.enforced.network {
        NetworkMode::Allowlist => Mode::Allowlist,
        NetworkMode::Internet => Mode::Internet,
        NetworkMode::None | NetworkMode::Open => Mode::None,
    };
    Ok(Settings {
        mode,
        allow: network.allow.clone(),
        host_ports: network.host_ports.clone(),
        peers: record.plan.service.as_ref().map(|it| it.peer_names()).unwrap_or_default(),
        upstream: if mode == Mode::None { None } else { record.profile.upstream()? },
    })
}

pub async fn attach(folder: &Folder, network: NetworkNamespace) -> Result<()> {
    call(folder, Call::Attach(network), CONFIGURE_LIMIT).await
}

pub async fn configure(folder: &Folder, settings: Settings) -> Result<()> {
    call(folder, Call::Configure(settings), CONFIGURE_LIMIT).await
}

/// What the sandbox was refused within this much `time`, each with its fix.
pub async fn refusals(folder: &Folder, record: &Record, time: Duration) -> Vec<String> {
    if record.gateway.is_none() {
        return Vec::new();
    }
    let refusals = call(folder, Call::Refusals(time), REFUSALS_LIMIT).await;
    refusals.unwrap_or_else(|_| record.gateway_failure().into_iter().collect())
}

async fn call<T: DeserializeOwned>(folder: &Folder, call: Call, limit: Duration) -> Result<T> {
    let exchange = async {
        let action = || "cannot reach the sandbox's gateway";
        // A socket's path has room for 107 bytes, and this one is short however long the folder's is.
        let dir = File::open(folder.path()).context(action)?;
        let path = format!("/proc/self/fd/{}/{SOCKET}", dir.as_raw_fd());
        let mut socket = UnixStream::connect(path).await.context(action)?;
        gateway::send(&mut socket, &call).await?;
        gateway::receive::<Result<T, Fault>>(&mut socket).await?
    };
    let late = |_| Error::new(ErrorCode::ConnectionLost, "the sandbox's gateway does not answer");
    Ok(timeout(limit, exchange).await.map_err(late)??)
}
