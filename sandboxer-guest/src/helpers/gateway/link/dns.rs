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
use crate::helpers::gateway::{relay, resolver};
use crate::plan::egress::Host;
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
        relay::reset_on_close(&client, false);
        loop {
            let bytes =
                timeout(IDLE_LIMIT, resolver::read_message(&mut client)).await.ok()?.ok()?;
            let place = self.queries.acquire().await;
            let answer = self.answer(&Query::parse(&bytes)?, true).await?;
            drop(place);
            resolver::write_message(&mut client, &answer).await.ok()?;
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

        let is_proxied = policy.upstream_for(&host).is_some();
        let is_made_up = is_proxied || policy.lists_host(&host);
        match query.kind() {
            Kind::Ipv4 if is_made_up => {
                if !is_proxied && self.egress.resolver.look_up(&name).await.is_err() {
                    // The name server can say whether there is no such name, or no answer for now.
                    return self.forward(query, over_tcp).await;
                }
                query.answer(RCODE::NoError, Some(self.names.borrow_mut().make_up(&name)))
            }
            Kind::OtherAddress if is_made_up => query.answer(RCODE::NoError, None),
            _ => self.forward(query, over_tcp).await,
        }
    }

    async fn forward(&self, query: &Query, over_tcp: bool) -> Option<Vec<u8>> {
        let Some(answer) = resolver::ask(&query.onward()?, over_tcp).await else {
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
