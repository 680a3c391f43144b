//! Bringing a sandbox's commits to the host, and no file.

use std::path::{Path, PathBuf};

use super::Sandbox;
use crate::{ApplyReport, AuditEntry, Result};

/// A fetch, from [`Sandbox::fetch`]. Await it.
#[must_use = "nothing happens until it is awaited"]
pub struct Fetch<'a> {
    sandbox: &'a Sandbox,
    folder: Option<PathBuf>,
}

impl Sandbox {
    /// Brings the branches that were made or moved inside to `refs/remotes/sandboxer/NAME/` of the source repo,
    /// as an apply does. It writes no file of the work tree. It also works on a sandbox that has ended.
    pub fn fetch(&self) -> Fetch<'_> {
        Fetch { sandbox: self, folder: None }
    }
}

impl Fetch<'_> {
    /// Brings them to this clone, and not to the source repo.
    pub fn to(self, folder: impl AsRef<Path>) -> Self {
        Self { folder: Some(folder.as_ref().into()), ..self }
    }

    #[tracing::instrument(name = "fetch", skip_all, fields(sandbox = %self.sandbox.id()))]
    async fn send(self) -> Result<ApplyReport> {
        let Self { sandbox, folder } = self;
        let entry = AuditEntry {
            host_path: folder.as_ref().map(AuditEntry::text),
            ..sandbox.entry("fetch")
        };
        let pending = sandbox.0.folder.begin(entry)?;
        let fetched = async {
            sandbox.must_be_owner("write to the host")?;
            let (record, channel, _lease) = sandbox.channel_for_reading().await?;
            let diff = sandbox.explained(sandbox.diff().through(&channel, &record).await).await?;
            let apply = folder.map_or(diff.apply_to_source(), |folder| diff.apply(folder));
            apply.only_commits().await
        };
        pending.end(fetched.await)
    }
}

crate::task::awaitable!(Fetch => ApplyReport);
