//! A second sandbox with the files of this one.

use super::Create;
use crate::model::Listener;
use crate::task::BoxFuture;
use crate::{Identity, Progress, Result, Sandbox, cancellable};

/// A fork, from [`Sandbox::fork`]. Await it.
#[must_use = "nothing happens until it is awaited"]
pub struct Fork<'a> {
    sandbox: &'a Sandbox,
    name: Option<String>,
    identity: Identity,
    detach: bool,
    listener: Listener,
    cancel: BoxFuture<'a, ()>,
}

impl Sandbox {
    /// Makes a new sandbox with the files that this one has now, its profile and its diff's base.
    pub fn fork(&self) -> Fork<'_> {
        let identity = self.identity().clone();
        let cancel = Box::pin(std::future::pending());
        Fork {
            sandbox: self,
            name: None,
            identity,
            detach: false,
            listener: Listener::default(),
            cancel,
        }
    }
}

impl<'a> Fork<'a> {
    /// A name for the new sandbox. See [`Create::name`].
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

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
        let Self { sandbox, name, identity, detach, listener, mut cancel } = self;
        let pending = sandbox.log("fork")?;
        let manager = sandbox.manager();
        let folder = manager.folder(sandbox.id())?;
        let forked = manager.with_new_storage(Some(&folder), |storage| async move {
            identity.check()?;
            let backend =
                cancellable(sandbox.save_for_a_fork(&storage, listener.clone()), &mut cancel)
                    .await?;
            // Whoever made this sandbox has consented to its backend.
            let create = Create::new(Some(manager.clone())).backend(backend).allow_unisolated(true);
            let mut create = create.identity(identity).detach(detach);
            if let Some(name) = name {
                create = create.name(name);
            }
            create.forking(storage, listener).cancel_on(cancel).await
        });
        pending.end(forked.await)
    }
}

crate::task::awaitable!(Fork => Sandbox);
