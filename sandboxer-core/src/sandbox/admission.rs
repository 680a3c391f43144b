//! The checks that every request passes before it reaches a guest. There is no other way in.

use std::fs::File;
use std::sync::Arc;

use sandboxer_guest::error::Context;

use super::Sandbox;
use crate::backend::Capability;
use crate::connection::{Channel, Lease};
use crate::lifecycle::Guest;
use crate::model::options::AuditOptions;
use crate::model::unsupported;
use crate::profile::is_account;
use crate::state::{Lock, Record};
use crate::{AuditEntry, Error, ErrorCode, Member, Result, State};

impl Sandbox {
    /// The record as it is on disk now, if the identity is right, any member is a driver, and the
    /// sandbox is ready.
    pub(crate) async fn admit(&self) -> Result<Arc<Record>> {
        self.local().abandoned.settled().await;
        self.wait_for_swap().await;
        let record = self.local().record.read(&self.0.folder)?;
        self.0.identity.must_be(&record.identity)?;
        if let Some(name) = &self.0.member
            && record.members.iter().all(|member| member.name != *name)
        {
            let error = Error::new(
                ErrorCode::NotGranted,
                format!("{name:?} is not a driver of {}", self.id()),
            );
            return Err(error.with_hint("its owner can `grant` that"));
        }
        if record.state != State::Ready || record.is_due() {
            self.must_be_running().await?;
        }
        Ok(record)
    }

    /// Those of its last start, whatever its state.
    #[cfg(feature = "embed")]
    pub(crate) fn recorded_warnings(&self) -> Result<Vec<String>> {
        Ok(self.local().record.read(&self.0.folder)?.warnings.clone())
    }

    /// Waits while a rollback swaps its folders, which goes on if its caller is killed.
    async fn wait_for_swap(&self) {
        let path = self.0.folder.swapping();
        let attempt = || Ok(File::open(&path).and_then(Lock::try_shared).context(String::new)?);
        if path.exists() {
            // It fails once the file has gone, and so has the swap.
            let _ = Lock::wait_for(attempt).await;
        }
    }

    pub(super) fn must_be_owner(&self, what: &str) -> Result<()> {
        self.0.member.as_ref().map_or(Ok(()), |name| {
            Err(Error::new(
                ErrorCode::NotGranted,
                format!("only the owner may {what}, and {name:?} is a member"),
            ))
        })
    }

    /// Whether it is the owner's handle, or a sudoer's.
    pub(super) fn is_privileged(&self, record: &Record) -> bool {
        self.0.member.as_ref().is_none_or(|name| {
            record.members.iter().any(|member| member.name == *name && member.sudo)
        })
    }

    /// Whether a request may act as `user`.
    pub(super) fn may_name(&self, record: &Record, user: Option<&str>) -> Result<()> {
        let Some(user) = user else { return Ok(()) };
        let is_own = |member: &Member| {
            Some(&member.name) == self.0.member.as_ref() && member.user.as_deref() == Some(user)
        };
        if !record.has_accounts() {
            Err(unsupported(&record.backend, "run as another user")
                .with_hint("use an image whose sandbox starts as root"))
        } else if !is_account(user) {
            Err(Error::invalid("the user is not the name or the id of an account"))
        } else if self.is_privileged(record) || record.members.iter().any(is_own) {
            Ok(())
        } else {
            Err(Error::new(
                ErrorCode::NotGranted,
                format!("only the owner or a sudoer may act as {user:?}"),
            )
            .with_hint("its owner can `grant` with sudo"))
        }
    }

    /// A connection to the guest of an admitted sandbox.
    pub(super) async fn channel(&self, record: &Record) -> Result<Channel> {
        if !record.owner_exec {
            return Err(unsupported(&record.backend, "run commands or reach files for its caller")
                .with_hint("use the way in that the sandbox's reachability gives"));
        }
        let mut cached = self.local().channel.lock().await;
        if let Some(channel) = cached.as_ref().filter(|channel| channel.is_usable()) {
            return Ok(channel.acting_as(self.0.member.clone()));
        }

        match self.0.manager.connect(record).await {
            Ok(channel) => Ok(cached.insert(channel).acting_as(self.0.member.clone())),
            // Nothing was sent, so if the sandbox has ended this is a plain refusal.
            Err(error) => self.must_be_running().await.and(Err(error)),
        }
    }

    /// A connection for reading files, which the owner still gets once it has expired or stopped.
    /// The guest that is then started for it lives as long as the lease.
    pub(super) async fn channel_for_reading(
        &self,
    ) -> Result<(Arc<Record>, Channel, Option<Lease>)> {
        let running = async {
            let record = self.admit().await?;
            self.channel(&record).await.map(|channel| (record, channel, None))
        };
        let refusal = match running.await {
            Err(error) if matches!(error.code(), ErrorCode::Expired | ErrorCode::NotReady) => error,
            running => return running,
        };
        let manager = &self.0.manager;
        let record = manager.observe(&self.0.folder).await?;
        let backend = manager.backend_for(&record)?;
        if self.0.member.is_some()
            || !matches!(record.state, State::Expired | State::Stopped)
            || !backend.capabilities().contains(&Capability::Reopen)
        {
            return Err(refusal);
        }
        let Some(Guest { channel, lease }) = manager.start_for_reading(&record).await? else {
            return Box::pin(self.channel_for_reading()).await;
        };
        Ok((Arc::new(record), channel, Some(lease)))
    }

    /// Says why a connection was lost, if the sandbox has ended. The code stays `connection_lost`:
    /// the request may have run, which a refusal would deny.
    pub(super) async fn explained<T>(&self, result: Result<T>) -> Result<T> {
        let error = match result {
            Err(error) if error.code() == ErrorCode::ConnectionLost => error,
            result => return result,
        };
        self.disconnect().await;
        Err(match self.must_be_running().await {
            Err(end) => end.reword(ErrorCode::ConnectionLost, |end| {
                format!("the request was cut short: {end}")
            }),
            Ok(()) => error
                .reword(ErrorCode::ConnectionLost, |cause| {
                    format!("lost the guest of {}: {cause}", self.id())
                })
                .with_hint("the request may or may not have run; the next one connects again"),
        })
    }

    pub(super) async fn has_expired(&self) -> bool {
        self.must_be_running().await.is_err_and(|end| end.code() == ErrorCode::Expired)
    }

    pub(super) async fn disconnect(&self) {
        self.local().channel.lock().await.take();
    }

    /// Whether a destroy is under way, or has just finished. A destroy takes the lock, logs its start,
    /// ends the guest, and only then writes the record, so the record alone would blame the guest.
    fn is_being_destroyed(&self) -> bool {
        let folder = &self.0.folder;
        let is_running_destroy = |entry: AuditEntry| {
            entry.op == "destroy" && entry.member.is_none() && entry.outcome == "unfinished"
        };
        let log = || folder.audit(&AuditOptions::default());
        // Waiting for the lock could deadlock: the caller may be the one that holds it.
        let is_locked = matches!(folder.try_lock(), Ok(None));
        if is_locked && log().is_ok_and(|log| log.flatten().any(is_running_destroy)) {
            return true;
        }
        folder.read().is_ok_and(|record| record.state == State::Destroyed)
    }

    pub(super) async fn must_be_running(&self) -> Result<()> {
        let id = self.id();
        let mut record = self.0.manager.observe(&self.0.folder).await?;
        if matches!(record.state, State::Ready | State::Stopped) && self.is_being_destroyed() {
            record.state = State::Destroyed;
            record.reason = None;
        }
        let reason = record.reason.filter(|reason| reason != record.state.as_str());
        let why = reason.map(|reason| format!(" ({reason})")).unwrap_or_default();
        let not_ready = |what: &str| Error::new(ErrorCode::NotReady, format!("{id} {what}{why}"));
        let read_files =
            "`resume` it; until `destroy` or `gc`, diff, download and snapshot also work as it is";
        Err(match record.state {
            State::Ready => return Ok(()),
            State::Provisioning => not_ready("is still being created"),
            State::Expired => {
                Error::new(ErrorCode::Expired, format!("{id} has expired")).with_hint(read_files)
            }
            State::Stopped => not_ready("has stopped").with_hint(read_files),
            State::Failed => not_ready("failed to start"),
            State::Destroyed => not_ready("was destroyed"),
        })
    }
}
