//! One connection to the proxy: its request is read, judged, and then joined to its server.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::net::{TcpStream, lookup_host};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::http::{self, Head, Refusal};
use super::log::Log;
use crate::error::{Context, Fault};
use crate::plan::egress::{Destination, Host, Rule};
use crate::wire::{Message, Stream, tunnel};

/// The time for the head of a request, and again for finding and reaching its server.
const STEP_LIMIT: Duration = Duration::from_secs(30);

/// An address that does not answer within this gets the next as a rival (RFC 8305).
const HEAD_START: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 8;

const FORBIDDEN: u16 = 403;

pub struct Proxy {
    pub rules: Vec<Rule>,
    pub log: Log,
}

impl Proxy {
    pub async fn serve(&self, stream: &Stream) -> Result<(), Fault> {
        let mut bytes = Vec::new();
        let opened = async {
            let late = |_| Refusal(408, "no whole request came in time".into());
            let head = timeout(STEP_LIMIT, read_head(stream, &mut bytes)).await.map_err(late)??;
            let late =
                |_| Err(Refusal(504, format!("{} did not answer in time", head.destination)));
            let server =
                timeout(STEP_LIMIT, self.reach(&head.destination)).await.unwrap_or_else(late);
            let outcome = match &server {
                Ok(_) => "ok",
                Err(Refusal(FORBIDDEN, _)) => "not_granted",
                Err(_) => "io",
            };
            self.log.note(&head.destination, outcome);
            Ok::<_, Refusal>((head, server?))
        };
        let (Head { onward, length, .. }, mut server) = match opened.await {
            Ok(opened) => opened,
            Err(refusal) => {
                stream.send_data(refusal.response().into()).await?;
                return stream.send(&Message::Done).await;
            }
        };
        if onward.is_none() {
            stream.send_data("HTTP/1.1 200 Connection established\r\n\r\n".into()).await?;
        }
        let first = [&onward.unwrap_or_default(), &bytes[length..]].concat();
        server.write_all(&first).await.context(|| "the connection failed")?;
        tunnel::join(stream, server).await
    }

    /// The name is looked up once, and only the addresses that were judged are connected to.
    async fn reach(&self, wanted: &Destination) -> Result<TcpStream, Refusal> {
        let fix = |missing: &Destination| {
            format!("add \"{}\" to network.allow in the profile", missing.as_rule())
        };
        if !wanted.is_listed(&self.rules) {
            return Err(Refusal(FORBIDDEN, format!("{wanted} is not allowed; {}", fix(wanted))));
        }
        let failed =
            |error| Refusal(502, Fault::os(format_args!("cannot reach {wanted}"), error).message);
        let found: Vec<SocketAddr> = match &wanted.host {
            Host::Address(address) => vec![(*address, wanted.port).into()],
            Host::Name(name) => {
                lookup_host((&**name, wanted.port)).await.map_err(failed)?.collect()
            }
        };
        let mut allowed = found.clone();
        allowed.retain(|address| wanted.at(address.ip()).is_allowed_address(&self.rules));
        if allowed.is_empty()
            && let Some(first) = found.first()
        {
            let inward = wanted.at(first.ip());
            let why = format!("{wanted} leads to {}, which is not public", inward.host);
            return Err(Refusal(FORBIDDEN, format!("{why}; {}", fix(&inward))));
        }
        connect_to_any(allowed).await.map_err(failed)
    }
}

async fn read_head(stream: &Stream, bytes: &mut Vec<u8>) -> Result<Head, Refusal> {
    loop {
        let more = stream.recv_data().await.ok().flatten();
        bytes.extend(more.ok_or_else(|| Refusal(400, "the request was cut short".into()))?);
        if let Some(head) = http::parse(bytes)? {
            return Ok(head);
        }
    }
}

async fn connect_to_any(addresses: Vec<SocketAddr>) -> std::io::Result<TcpStream> {
    // The families take turns, in case one of them leads nowhere from here.
    let mut counts = [0; 2];
    let mut ranked = Vec::new();
    for address in addresses {
        let count = &mut counts[usize::from(address.is_ipv4())];
        *count += 1;
        ranked.push((*count, address));
    }
    ranked.sort_by_key(|(rank, _)| *rank);
    let mut waiting = ranked.into_iter().take(MAX_ADDRESSES);
    let mut attempts = JoinSet::new();
    let mut failure = std::io::ErrorKind::NotFound.into();
    loop {
        if let Some((_, address)) = waiting.next() {
            attempts.spawn(TcpStream::connect(address));
        }
        tokio::select! {
            () = sleep(HEAD_START) => {}
            attempt = attempts.join_next() => match attempt.transpose()? {
                Some(Ok(socket)) => return Ok(socket),
                Some(Err(error)) => failure = error,
                None => return Err(failure),
            },
        }
    }
}
