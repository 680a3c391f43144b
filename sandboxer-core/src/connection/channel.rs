//! The host's side of a connection to a guest.

use std::sync::Arc;
use std::time::Duration;

use sandboxer_guest::error::Fault;
use sandboxer_guest::wire::{Claim, Client, Item, Message, Probe, Request, Stream};
use tokio::runtime::{Handle, Id};

use super::{Transport, shortcut};
use crate::{Error, ErrorCode, Result};

/// How long a guest may take over something that needs no work of it.
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);

/// How long a guest may be silent in the middle of a file call.
pub(crate) const IDLE_TIMEOUT: Duration = Duration::from_secs(300);

/// Waits for one step of an exchange, for no longer than `limit`.
pub(crate) async fn within<T>(
    limit: Duration,
    step: impl Future<Output = Result<T, Fault>>,
) -> Result<T> {
    let stalled = |_| Error::new(ErrorCode::ConnectionLost, "the guest stopped responding");
    Ok(tokio::time::timeout(limit, step).await.map_err(stalled)??)
}

/// A connection, which lives as long as a clone of this or one of its streams does.
#[derive(Clone)]
pub(crate) struct Channel {
    client: Arc<Client>,
    /// The [`shortcut`] to the guest if there is one, and otherwise `client`.
    shortest: Arc<Client>,
    /// The runtime whose task moves its frames.
    runtime: Id,
    /// Whose requests these are, if not the owner's.
    member: Option<String>,
}

impl Channel {
    pub async fn open(transport: Transport) -> Result<Self> {
        let client =
            within(REPLY_TIMEOUT, Client::connect(transport.reader, transport.writer)).await?;
        let shortcut = async { shortcut::take(&client, &transport.shortcut?).await };
        let shortcut = within(REPLY_TIMEOUT, async { Ok(shortcut.await) }).await?;
        let client = Arc::new(client);
        let shortest = shortcut.map_or_else(|| Arc::clone(&client), Arc::new);
        Ok(Self { client, shortest, runtime: Handle::current().id(), member: None })
    }

    /// Whether a request sent from here and now can be expected to move.
    pub fn is_usable(&self) -> bool {
        self.runtime == Handle::current().id()
            && !self.client.is_closed()
            && !self.shortest.is_closed()
    }

    pub fn request(&self, mut request: Request) -> Result<Stream> {
        // A shim has to overhear what bears on the sandbox's life.
        let is_about_life =
            matches!(request, Request::Claim(_) | Request::SetTtl(_) | Request::Stop);
        let client = if is_about_life { &self.client } else { &self.shortest };
        if let Some(member) = &self.member {
            request = Request::As(member.clone(), Box::new(request));
        }
        Ok(client.open(&request)?)
    }

    pub fn acting_as(&self, member: Option<String>) -> Self {
        Self { member, ..self.clone() }
    }

    pub async fn closed(&self) {
        self.client.closed().await;
    }

    /// Takes charge of a fresh guest.
    pub async fn claim(&self, claim: Claim) -> Result<Lease> {
        let stream = self.request(Request::Claim(claim))?;
        within(REPLY_TIMEOUT, stream.recv_done()).await?;
        Ok(Lease(stream))
    }

    pub async fn probe(&self) -> Result<Probe> {
        match within(REPLY_TIMEOUT, self.request(Request::Probe)?.recv()).await? {
            Item::Message(Message::Probe(probe)) => Ok(probe),
            _ => Err(Stream::out_of_turn().into()),
        }
    }

    pub async fn set_ttl(&self, ttl: Duration) -> Result<()> {
        within(REPLY_TIMEOUT, self.request(Request::SetTtl(ttl))?.recv_done()).await
    }

    /// Asks the guest to end, and waits until it has let go of the connection.
    pub async fn stop(&self) -> Result<()> {
        let stream = self.request(Request::Stop)?;
        within(REPLY_TIMEOUT, async { Ok(stream.closed().await) }).await.map(drop)
    }
}

/// A claimed guest, which ends when this is dropped unless it was declared ready.
pub(crate) struct Lease(Stream);

impl Lease {
    pub async fn ready(self, ttl: Duration, detached: bool) -> Result<()> {
        within(REPLY_TIMEOUT, self.0.send(&Message::Ready { ttl, detached })).await?;
        within(REPLY_TIMEOUT, self.0.recv_done()).await
    }
}
