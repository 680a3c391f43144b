//! Reading a sandbox's audit log.

use jiff::Timestamp;

use super::Broker;
use crate::lifecycle::Manager;
use crate::model::options::AuditOptions;
use crate::task::blocking;
use crate::{AuditEntries, AuditEntry, Result};

/// A reading of an audit log, from [`Broker::audit`]. Await it.
#[must_use = "nothing happens until it is awaited"]
pub struct Audit<'a> {
    manager: &'a Manager,
    sandbox_id: String,
    pub(crate) options: AuditOptions,
}

impl Broker {
    /// Every request that was made of a sandbox, refused ones included, oldest first.
    pub fn audit(&self, sandbox_id: impl AsRef<str>) -> Audit<'_> {
        let sandbox_id = sandbox_id.as_ref().into();
        Audit { manager: &self.manager, sandbox_id, options: AuditOptions::default() }
    }
}

impl Audit<'_> {
    /// Only the last `count`.
    pub fn tail(mut self, count: usize) -> Self {
        self.options.tail = Some(count);
        self
    }

    /// Only those that came at `time` or later.
    pub fn since(mut self, time: Timestamp) -> Self {
        self.options.since = Some(time);
        self
    }

    /// Gives the entries one at a time, for a log that is too long to hold.
    pub async fn entries(self) -> Result<AuditEntries> {
        let (folder, options) = (self.manager.find(&self.sandbox_id, None)?, self.options);
        blocking(move |_| folder.audit(&options)).await
    }

    async fn send(self) -> Result<Vec<AuditEntry>> {
        let entries = self.entries().await?;
        blocking(move |_| entries.collect()).await
    }
}

crate::task::awaitable!(Audit => Vec<AuditEntry>);
