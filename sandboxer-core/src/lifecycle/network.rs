//! Starting a sandbox's gateway, and keeping it in step with the record.

use std::process::Command;

use sandboxer_guest::error::Context;
use sandboxer_guest::plan::gateway::Start;
use sandboxer_guest::plan::launch::{Isolation, Launch};

use super::Manager;
use crate::Result;
use crate::backend::kit::launcher;
use crate::network::gateway;
use crate::state::{Gateway, Presence, Record};

impl Manager {
    /// Starts a gateway if the record's network takes one and none runs. It allows nothing yet.
    pub async fn start_gateway(&self, record: &Record) -> Result<Option<Gateway>> {
        let running = record.gateway.clone().filter(|it| it.process.presence() != Presence::Exited);
        if running.is_some() || !gateway::is_needed(&gateway::settings(record)?) {
            return Ok(running);
        }
        let network = record.local_guest.as_ref().map(|guest| guest.network());
        let network = network.transpose().context(|| "cannot enter the sandbox's network");
        let dir = self.folder(&record.id)?.path().into();
        let start = Start { dir, network: network.clone().unwrap_or_default() };

        let mut command = Command::new(self.state().guest()?);
        // The folder is there for `ps` to show.
        command.arg("gateway").arg(&start.dir).env_clear();
        let launch = Launch::new(Isolation::Gateway(start), Vec::new());
        let launched = launcher::launch(command, &launch).await;
        let (process, _) = launched.map_err(|error| error.because("the gateway did not start"))?;
        Ok(Some(Gateway { process, link_failure: network.err().map(|fault| fault.message) }))
    }

    /// Has the gateway enforce the record's network, for a guest that has been claimed. The caller stores
    /// the record.
    pub async fn apply_network(&self, record: &mut Record) -> Result<()> {
        record.gateway = self.start_gateway(record).await?;
        let settings = gateway::settings(record)?;
        if let Some(running) = &mut record.gateway {
            let link_failure = gateway::configure(&self.folder(&record.id)?, settings).await?;
            running.link_failure = link_failure.or(running.link_failure.take());
        }
        Ok(())
    }
}
