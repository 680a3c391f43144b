//! A second sandbox with the files of this one.

use super::Sandbox;
use super::snapshots::Options;
use crate::cancel::Cancel;
use crate::progress::Listener;
use crate::{BoxFuture, Error, ErrorCode, Identity, Progress, Result};

/// A fork, from [`Sandbox::fork`]. Await it.
#[must_use = "nothing happens until it is awaited"]
pub struct Fork<'a> {
    sandbox: &'a Sandbox,
    identity: Identity,
    detach: bool,
    listener: Listener,
    cancel: BoxFuture<'a, ()>,
}

impl Sandbox {
    /// Makes a new sandbox with the files that this one has now, its profile and its diff's base.
    pub fn fork(&self) -> Fork<'_> {
        let (identity, cancel) = (self.0.identity.clone(), Box::pin(std::future::pending()));
        Fork { sandbox: self, identity, detach: false, listener: Listener::default(), cancel }
    }
}

impl<'a> Fork<'a> {
    /// What the new sandbox is bound to. The default is the same as for this one.
    pub fn identity(self, identity: Identity) -> Self {
        Self { identity, ..self }
    }

    /// Lets the new sandbox outlive this process, until its expiry.
    pub fn detach(self, detach: bool) -> Self {
        Self { detach, ..self }
    }

    /// Reports the work as it goes.
    pub fn on_progress(self, callback: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { listener: Listener::new(callback), ..self }
    }

    /// Gives up with `cancelled` when `signal` completes, once all is undone.
    pub fn cancel_on<'b>(self, signal: impl Future<Output = ()> + Send + 'b) -> Fork<'b>
    where
        'a: 'b,
    {
        Fork { cancel: Box::pin(signal), ..self }
    }

    #[tracing::instrument(name = "fork", skip_all, fields(sandbox = %self.sandbox.id()))]
    async fn send(self) -> Result<Sandbox> {
        let Self { sandbox, identity, detach, listener, mut cancel } = self;
        let (broker, pending) = (&sandbox.0.broker, sandbox.0.folder.begin(sandbox.entry("fork"))?);
        let forked = broker.with_new_slot(|slot| async move {
            identity.check()?;
            let options = Options { listener: listener.clone(), is_for_a_fork: true, ..Options::default() };
let never = Cancel::default();
            let (_, source) = tokio::select! {
                filled = sandbox.fill(&slot, &options, &never) => filled?,
                () = &mut cancel => return Err(Error::new(ErrorCode::Cancelled, "the fork was cancelled")),
            };
            // Whoever made this sandbox has consented to its backend.
            let create = broker.create().backend(&source.backend).allow_unisolated(true);
            create.identity(identity).detach(detach).forking(slot, listener).cancel_on(cancel).await
        });
        pending.end(forked.await)
    }
}

crate::awaitable!(Fork => Sandbox);
