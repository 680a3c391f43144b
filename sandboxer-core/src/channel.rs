//! The host's side of a connection to a guest.

use std::sync::Arc;
use std::time::Duration;

use sandboxer_guest::wire::{
    Claim, Client, Fault, Item, Message, Request, Stream, Survey, Tenancy,
};
use tokio::runtime::{Handle, Id};

use crate::backend::Transport;
use crate::gateway::Gateway;
use crate::profile::WhenBusy;
use crate::state::Record;
use crate::{Error, ErrorCode, Result, shortcut};

/// How long a guest may take over something that needs no work of it.
const PROMPT: Duration = Duration::from_secs(60);

/// How long a guest may be silent in the middle of a file call.
pub(crate) const PATIENCE: Duration = Duration::from_secs(300);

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
    /// The same, unless there is a [`shortcut`].
    shortest: Arc<Client>,
    /// The runtime whose task moves its frames.
    runtime: Id,
    /// Whose requests these are, if not the owner's.
    member: Option<String>,
}

impl Channel {
    pub async fn open(transport: Transport) -> Result<Self> {
        let client = within(PROMPT, Client::connect(transport.reader, transport.writer)).await?;
        let shortcut = async { shortcut::take(&client, &transport.shortcut?).await };
        let shortcut = within(PROMPT, async { Ok(shortcut.await) }).await?;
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

    pub fn request(&self, request: Request) -> Result<Stream> {
        let as_member = |request, member: &String| Request::As(member.clone(), Box::new(request));
        // A keeper has to overhear what bears on the sandbox's life.
        let is_about_life =
            matches!(request, Request::Claim(_) | Request::SetTtl(_) | Request::Stop);
        let client = if is_about_life { &self.client } else { &self.shortest };
        Ok(client.open(&self.member.iter().fold(request, as_member))?)
    }

    pub fn acting_as(&self, member: Option<String>) -> Self {
        Self { member, ..self.clone() }
    }

    pub async fn closed(&self) {
        self.client.closed().await;
    }

    /// Takes charge of a fresh guest.
    pub async fn claim(&self, record: &Record, gateway: &Gateway) -> Result<Lease> {
        let profile = &record.profile;
        let stream = self.request(Request::Claim(Claim {
            workdir: record.workdir.clone().into(),
            env: gateway.variables().into_iter().chain(profile.env.clone()).collect(),
            background: profile.exec.max_background,
            ports: gateway.ports(),
            slots: profile.exec.max_concurrent,
            wait_for_slot: profile.exec.when_busy == WhenBusy::Wait,
            patience: profile.max_ttl.max(Duration::from_secs(24 * 3600)),
            limits: record.enforced.limits.for_kernel(),
            min_free_disk: record.enforced.limits.min_free_disk,
            expendable: record.enforced.isolation != "none",
            tenancy: record.image_user.clone().map(|image_user| Tenancy {
                user: profile.user.clone().unwrap_or_else(|| image_user.clone()),
                image_user,
            }),
        }))?;
        within(PROMPT, stream.recv_done()).await?;
        Ok(Lease(stream))
    }

    pub async fn survey(&self) -> Result<Survey> {
        match within(PROMPT, self.request(Request::Survey)?.recv()).await? {
            Item::Message(Message::Survey(survey)) => Ok(survey),
            _ => Err(Stream::out_of_turn().into()),
        }
    }

    pub async fn set_ttl(&self, ttl: Duration) -> Result<()> {
        within(PROMPT, self.request(Request::SetTtl(ttl))?.recv_done()).await
    }

    /// Asks the guest to end, and waits until it has let go of the connection.
    pub async fn stop(&self) -> Result<()> {
        let stream = self.request(Request::Stop)?;
        within(PROMPT, async { Ok(stream.closed().await) }).await.map(drop)
    }
}

/// A claimed guest, which ends when this is dropped unless it was declared ready.
pub(crate) struct Lease(Stream);

impl Lease {
    pub async fn ready(self, ttl: Duration, detached: bool) -> Result<()> {
        within(PROMPT, self.0.send(&Message::Ready { ttl, detached })).await?;
        within(PROMPT, self.0.recv_done()).await
    }
}
