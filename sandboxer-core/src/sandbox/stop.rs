//! Stopping a sandbox, resuming it, and letting it outlive its creator.

use std::sync::Arc;
use std::time::Duration;

use sandboxer_guest::wire::Request;

use super::Sandbox;
use crate::connection::{IDLE_TIMEOUT, within};
use crate::lifecycle::Resumption;
use crate::model::unsupported;
use crate::{AuditEntry, Result, Status};

/// A resume, from [`Sandbox::resume`]. Await it.
#[must_use = "nothing happens until it is awaited"]
pub struct Resume<'a> {
    sandbox: &'a Sandbox,
    resumption: Resumption,
}

impl Sandbox {
    /// Ends every process, by `SIGTERM` and two seconds later by `SIGKILL`, and keeps the files. It returns
    /// once those are on the disk. Stopping a sandbox that has ended succeeds.
    pub async fn stop(&self) -> Result<Status> {
        self.change(self.entry("stop"), |sandbox, _| async move {
            sandbox.must_own("stop the sandbox")?;
            sandbox.0.manager.stop(&sandbox.0.folder).await?;
            sandbox.disconnect().await;
            sandbox.status().await
        })
        .await
    }

    /// Starts a sandbox that has stopped or expired, also after a reboot or an upgrade. It has the same id,
    /// files, diff base and members, and `setup` does not run again. One that runs is left as it is.
    ///
    /// The result's [`unclean_stop`](Status::unclean_stop) says if it had not ended in order.
    pub fn resume(&self) -> Resume<'_> {
        Resume { sandbox: self, resumption: Resumption::default() }
    }

    /// Lets a running sandbox outlive the process that created it, until its expiry. It takes `namespace` or `bwrap`.
    pub async fn detach(&self) -> Result<Status> {
        self.change(self.entry("detach"), |sandbox, _| async move {
            sandbox.must_own("detach the sandbox")?;
            let lock = sandbox.0.folder.lock().await?;
            let mut record = Arc::unwrap_or_clone(sandbox.admit().await?);
            if record.creator.take().is_some() {
                // The others have a shim, which would not hear of it.
                if record.enforced.isolation != "namespace" {
                    let error = unsupported(&record.backend, "detach a sandbox that runs");
                    return Err(error.with_hint("stop it, and resume it with `detach`"));
                }
                let stream = sandbox.channel(&record).await?.request(Request::Detach)?;
                within(IDLE_TIMEOUT, stream.recv_done()).await?;
                sandbox.0.folder.write(&lock, &record)?;
            }
            Ok(record.status())
        })
        .await
    }

    /// The checks of a request that only the owner may make, and that needs no running sandbox.
    pub(super) fn must_own(&self, what: &str) -> Result<()> {
        self.0.identity.must_be(&self.0.folder.read()?.identity)?;
        self.must_be_owner(what)
    }
}

impl Resume<'_> {
    /// How long it is to live from now, within the profile's `max_ttl`. The default is the profile's `ttl`.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.resumption.ttl = Some(ttl);
        self
    }

    /// Lets it outlive this process. A sandbox that was detached stays so in any case.
    pub fn detach(mut self, detach: bool) -> Self {
        self.resumption.detach = detach;
        self
    }

    /// For a service whose clients may resume: `max_ttl` goes on counting, and does not start anew.
    #[doc(hidden)]
    pub fn keep_max_ttl(mut self, keep: bool) -> Self {
        self.resumption.keeps_max_ttl = keep;
        self
    }

    async fn send(self) -> Result<Status> {
        let Self { sandbox, resumption } = self;
        let entry = AuditEntry { ttl: resumption.ttl, ..sandbox.entry("resume") };
        let resumed = sandbox.change(entry, |sandbox, _| async move {
            sandbox.must_own("resume the sandbox")?;
            let restarts = sandbox.0.folder.read()?.restarts;
            let record = sandbox.0.manager.resume(&sandbox.0.folder, resumption).await?;
            if let Some(ttl) = resumption.ttl
                && let Some(expiry) = record.expires_at.filter(|_| record.restarts > restarts)
            {
                sandbox.share_expiry(expiry - ttl, ttl).await?;
            }
            Ok(record.status())
        });
        resumed.await
    }
}

crate::task::awaitable!(Resume => Status);
