//! Starting a sandbox's gateway, and keeping it in step with the record.

use std::process::Command;

use sandboxer_guest::error::Context;
use sandboxer_guest::plan::launch::{Isolation, Launch};

use super::Manager;
use crate::backend::Transport;
use crate::backend::kit::launcher::{self, Launched};
use crate::network::gateway;
use crate::profile::NetworkMode;
use crate::state::{Gateway, Presence, Record};
use crate::{Error, Result};

/// A gateway that allows nothing yet. It ends when this is dropped, unless it has been given settings.
pub(crate) struct NewGateway {
    pub record: Gateway,
    _connection: Transport,
}

impl Manager {
    /// Starts a gateway, if `mode` or the host ports take one and none runs. The guest need not run yet.
    pub async fn start_gateway(
        &self,
        record: &Record,
        mode: NetworkMode,
    ) -> Result<Option<NewGateway>> {
        let is_needed = mode.is_filtered() || !record.profile.network.host_ports.is_empty();
        let runs =
            record.gateway.as_ref().is_some_and(|it| it.process.presence() != Presence::Exited);
        if runs || !is_needed || !record.owner_exec {
            return Ok(None);
        }
        let dir = self.folder(&record.id)?.path().to_owned();
        let mut command = Command::new(self.state().guest()?);
        // The folder is there for `ps` to show.
        command.arg("gateway").arg(&dir).env_clear();
        let isolate = || Ok(Isolation::Gateway(dir.into()));
        let launched = launcher::launch(command, &Launch::new(Vec::new()), isolate).await;
        let Launched { process, transport: _connection, .. } =
            launched.map_err(|error| error.because("the gateway did not start"))?;
        Ok(Some(NewGateway { record: Gateway { process, link_failure: None }, _connection }))
    }

    /// Gives the sandbox an interface, if its network takes one and it can have one. Gives the reason if
    /// that fails, which leaves the proxy as the way out.
    pub(super) async fn attach_gateway(&self, record: &Record) -> Option<String> {
        let guest =
            record.local_guest.as_ref().filter(|_| record.enforced.network.is_filtered())?;
        let attached = async {
            let network = guest.network().context(|| "cannot enter the sandbox's network")?;
            gateway::attach(&self.folder(&record.id)?, network).await
        };
        attached.await.err().map(|error: Error| error.message().into())
    }

    /// Has the record's gateway enforce its network, for a guest that has been claimed.
    pub(super) async fn configure_gateway(
        &self,
        record: &mut Record,
        link_failure: Option<String>,
    ) -> Result<()> {
        let Some(running) = &mut record.gateway else { return Ok(()) };
        running.link_failure = link_failure;
        gateway::configure(&self.folder(&record.id)?, gateway::settings(record)?).await
    }

    /// Brings the gateway of a sandbox that runs in line with `record`. The caller stores the record.
    pub async fn apply_network(&self, record: &mut Record) -> Result<()> {
        let link_failure = self.attach_gateway(record).await;
        self.configure_gateway(record, link_failure).await
    }
}
