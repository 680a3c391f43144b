//! Removing what has ended, and what a crash left.

use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;

use super::Broker;
use crate::backend::{Estate, guest_answers};
use crate::state::{Folder, Record};
use crate::{Error, ErrorCode, Result, SandboxId, State};

/// A collection, from [`Broker::gc`]. Await it.
#[must_use = "nothing happens until it is awaited"]
pub struct Gc<'a> {
    broker: &'a Broker,
    older_than: Duration,
    dry_run: bool,
}

/// What a collection did.
#[derive(Debug, Default, Serialize)]
#[non_exhaustive]
pub struct GcReport {
    /// The sandboxes that were removed, or that would be.
    pub removed: Vec<SandboxId>,
    /// Those that could not be.
    pub failed: Vec<GcFailure>,
    /// Whether it only looked.
    pub dry_run: bool,
}

/// A sandbox that a collection could not remove.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct GcFailure {
    /// Its id.
    pub sandbox_id: SandboxId,
    /// Why not.
    pub error: Error,
}

impl Broker {
    /// Removes the sandboxes that ended more than a day ago, with their files, records and audit
    /// logs, and whatever a crash left. It spares those that run, those of a later release, and
    /// snapshots.
    pub fn gc(&self) -> Gc<'_> {
        Gc { broker: self, older_than: Duration::from_secs(24 * 3600), dry_run: false }
    }
}

impl Gc<'_> {
    /// How long ago a sandbox must have ended.
    pub fn older_than(self, older_than: Duration) -> Self {
        Self { older_than, ..self }
    }

    /// Only says what would be removed.
    pub fn dry_run(self, dry_run: bool) -> Self {
        Self { dry_run, ..self }
    }

    #[tracing::instrument(name = "gc", skip_all)]
    async fn send(self) -> Result<GcReport> {
        let mut report = GcReport { dry_run: self.dry_run, ..GcReport::default() };
        for folder in self.broker.state().folders()? {
            let sandbox_id = folder.id().clone();
            match self.collect(&folder).await {
                Ok(true) => report.removed.push(sandbox_id),
                Ok(false) => {}
                Err(error)
                    if matches!(
                        error.code(),
                        ErrorCode::SandboxNotFound | ErrorCode::StateTooNew
                    ) => {}
                Err(error) => report.failed.push(GcFailure { sandbox_id, error }),
            }
        }
        let estate = Estate(self.broker.state().clone());
        for backend in &self.broker.0.backends {
            for (sandbox_id, removed) in backend.sweep(&estate, self.dry_run).await {
                match removed {
                    Ok(()) => report.removed.push(sandbox_id),
                    Err(error) => report.failed.push(GcFailure { sandbox_id, error }),
                }
            }
        }
        report.removed.sort();
        report.removed.dedup();
        if !self.dry_run {
            self.broker.state().remove_old_guests();
            for key in self.broker.state().slot_keys() {
                self.broker.let_go_of(&key).await;
            }
        }
        Ok(report)
    }

    async fn collect(&self, folder: &Folder) -> Result<bool> {
        let Some(lock) = folder.try_lock()? else { return Ok(false) };
        let (record, is_garbage) = match folder.read() {
            Ok(record) if record.must_be_on_this_host().is_err() => return Ok(false),
            Ok(mut record) => {
                let was_provisioning = record.state == State::Provisioning;
                if self.broker.update(&mut record).await && !self.dry_run {
                    let _ = folder.write(&lock, &record);
                }
                let crashed = was_provisioning && record.state == State::Failed;
                let is_garbage = crashed || self.is_old(&record);
                (Some(record), is_garbage)
            }
            Err(error) if error.code() == ErrorCode::SandboxNotFound => {
                (None, !guest_answers(folder.path()).await)
            }
            Err(error) if error.code() == ErrorCode::StateCorrupt => (
                None,
                self.is_old(&Record::unreadable(folder, &error))
                    && !guest_answers(folder.path()).await,
            ),
            Err(error) => return Err(error),
        };
        if is_garbage && !self.dry_run {
            self.broker.erase(folder, &lock, record.as_ref()).await?;
        }
        Ok(is_garbage)
    }

    fn is_old(&self, record: &Record) -> bool {
        let age =
            |ended| Duration::try_from(Timestamp::now().duration_since(ended)).unwrap_or_default();
        record.ended_at.is_some_and(|ended| age(ended) >= self.older_than)
    }
}

crate::awaitable!(Gc => GcReport);
