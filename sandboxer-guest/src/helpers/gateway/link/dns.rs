//! The sandbox's name server.

use std::rc::Rc;
use std::time::Duration;

use simple_dns::RCODE;
use tokio::net::TcpStream;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::Link;
use crate::helpers::gateway::protocols::dns::{self, Kind, Query};
use crate::helpers::gateway::protocols::packet::Origin;
use crate::helpers::gateway::{name_servers, sockets};
use crate::plan::egress::{Host, is_public};
use crate::plan::gateway::Mode;

/// More are dropped, and their clients ask again.
pub const MAX_QUERIES: usize = 128;
const IDLE_LIMIT: Duration = Duration::from_secs(30);

impl Link {
    pub(super) fn query_by_udp(self: &Rc<Self>, origin: Origin, bytes: &[u8]) {
        let Some(query) = Query::parse(bytes) else { return };
        let Ok(place) = self.queries.clone().try_acquire_owned() else { return };
        let this = Rc::clone(self);
        spawn_local(async move {
            let answer = this.answer(&query, false).await;
            this.reply(answer.and_then(|answer| origin.datagram(&answer)));
            drop(place);
        });
    }

    pub(super) async fn queries_by_tcp(&self, mut client: TcpStream) -> Option<()> {
        sockets::reset_on_close(&client, false);
        loop {
            let bytes =
                timeout(IDLE_LIMIT, name_servers::read_message(&mut client)).await.ok()?.ok()?;
            let place = self.queries.acquire().await;
            let answer = self.answer(&Query::parse(&bytes)?, true).await?;
            drop(place);
            name_servers::write_message(&mut client, &answer).await.ok()?;
        }
    }

    async fn answer(&self, query: &Query, over_tcp: bool) -> Option<Vec<u8>> {
        let policy = self.egress.policy();
        let Some(name) = query.name() else {
            return match policy.mode {
                Mode::Internet => self.forward(query, over_tcp).await,
                _ => query.answer(RCODE::NameError, None),
            };
        };
        let host = Host::Name(name.clone());
        if let Err(refusal) = policy.check_query(&host) {
            // Many programs look up the names of their peers' addresses, and do without.
            if !name.ends_with(".arpa") {
                self.egress.log.refused(&refusal);
            }
            return query.answer(RCODE::NameError, None);
        }

        if query.kind() == Kind::Other || !self.gets_made_up_address(&name).await {
            return self.forward(query, over_tcp).await;
        }
        let address = (query.kind() == Kind::Ipv4).then(|| self.names.borrow_mut().make_up(&name));
        query.answer(RCODE::NoError, address)
    }

    async fn gets_made_up_address(&self, name: &str) -> bool {
        let (policy, host) = (self.egress.policy(), Host::Name(name.into()));
        if policy.upstream_for(&host).is_some() {
            return true;
        } else if !policy.lists_host(&host) {
            return false;
        }
        // After a failure, the name server can say whether there is no such name, or no answer for now.
        let Ok(addresses) = self.egress.resolver.look_up(name).await else { return false };
        // A private server's name may be in the host's `/etc/hosts` alone.
        policy.mode == Mode::Allowlist || !addresses.into_iter().all(is_public)
    }

    async fn forward(&self, query: &Query, over_tcp: bool) -> Option<Vec<u8>> {
        let Some(answer) = name_servers::ask(&query.onward()?, over_tcp).await else {
            return query.answer(RCODE::ServerFailure, None);
        };
        if let Some(name) = query.name() {
            for address in dns::addresses(&answer) {
                self.names.borrow_mut().real.insert(address, &name);
            }
        }
        Some(answer)
    }
}
