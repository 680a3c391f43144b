//! What a record says of a sandbox's network.

use serde::{Deserialize, Serialize};

use super::Record;
use crate::State;
use crate::profile::NetworkMode;
use crate::state::{Presence, ProcessStamp};

/// The gateway of a sandbox's present guest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Gateway {
    pub process: ProcessStamp,
    /// Why it could not give the sandbox an interface.
    pub link_failure: Option<String>,
}

impl Record {
    /// What to say of a sandbox whose gateway has ended before it.
    pub fn gateway_failure(&self) -> Option<String> {
        let gateway = self.gateway.as_ref().filter(|_| self.state == State::Ready)?;
        (self.other_host().is_none() && gateway.process.presence() == Presence::Exited).then(|| {
            format!(
                "the sandbox's gateway has ended, so no connection leads through it; \
                 `set_network` (`sandboxer network {}`) starts another",
                self.id
            )
        })
    }

    /// Brings `enforced` and the warnings up to date with the gateway, for a status.
    pub(super) fn describe_network(&mut self) {
        let failure = self.gateway_failure();
        let mode = self.enforced.network;
        if failure.is_some() && mode.is_filtered() {
            self.enforced.network = NetworkMode::None;
        } else if mode.is_filtered() {
            let link_failure = self.gateway.as_ref().and_then(|it| it.link_failure.clone());
            self.enforced.allow = self.profile.network.allow.clone();
            self.enforced.proxy_only = self.local_guest.is_none() || link_failure.is_some();
            let cause = link_failure.or_else(|| {
                let is_surprising = self.local_guest.is_none() && mode == NetworkMode::Internet;
                is_surprising.then(|| "the namespace backend has a network for any program".into())
            });
            self.warn(cause.map(|cause| {
                format!(
                    "only programs that use http_proxy and https_proxy reach the network, as package \
                     managers do; {cause}"
                )
            }));
        }
        self.warn(failure);
    }
}
