//! Asking what has changed in the workspace.

use sandboxer_guest::error::Context;

use super::Sandbox;
use super::base::base_of;
use crate::apply::Journal;
use crate::changes::{Origin, Place, Scope, compare};
use crate::connection::Channel;
use crate::model::options::DiffOptions;
use crate::state::Record;
use crate::task::blocking;
use crate::{AuditEntry, Diff, Result};

/// A comparison, from [`Sandbox::diff`]. Await it.
#[must_use = "nothing happens until it is awaited"]
pub struct Compare<'a> {
    sandbox: &'a Sandbox,
    pub(crate) options: DiffOptions,
}

impl Sandbox {
    /// What has changed in the workspace, and which branches have moved, since the sandbox became ready;
    /// or, after a fork or a snapshot, since the first of its ancestors did. Untracked files that git
    /// would ignore are only named. It also works on a sandbox that has expired or stopped.
    pub fn diff(&self) -> Compare<'_> {
        Compare { sandbox: self, options: DiffOptions::default() }
    }
}

impl Compare<'_> {
    /// Compares with this snapshot, and not with the workspace as it began.
    pub fn since(mut self, snapshot: impl AsRef<str>) -> Self {
        self.options.since = Some(snapshot.as_ref().into());
        self
    }

    /// Also includes the ignored files that are new or have changed, each as added.
    pub fn ignored(mut self, ignored: bool) -> Self {
        self.options.ignored = ignored;
        self
    }

    #[tracing::instrument(name = "diff", skip_all, fields(sandbox = %self.sandbox.id()))]
    async fn send(self) -> Result<Diff> {
        let entry =
            AuditEntry { snapshot: self.options.since.clone(), ..self.sandbox.entry("diff") };
        let pending = self.sandbox.0.folder.begin(entry)?;
        let compared = async {
            let (record, channel, _lease) = self.sandbox.channel_for_reading().await?;
            self.sandbox.explained(self.through(&channel, &record).await).await
        };
        pending.end(compared.await)
    }

    pub(super) async fn through(&self, channel: &Channel, record: &Record) -> Result<Diff> {
        let sandbox = self.sandbox;
        let manager = &sandbox.0.manager;
        let is_privileged = sandbox.is_privileged(record);
        let (base, _storage) = match &self.options.since {
            None => (sandbox.base(record).await?, None),
            Some(name) => {
                if !is_privileged {
                    // It would show the files of any sandbox's snapshot.
                    sandbox.must_be_owner("compare with a snapshot")?;
                }
                let storage = manager.names().find(name, &record.identity.project).await?;
                (base_of(&storage, record).await?, Some(storage))
            }
        };
        let is_partial = self.options.since.is_some();
        let mut scope = Scope {
            ignored: self.options.ignored,
            stamps: (!is_partial).then(|| sandbox.0.folder.changes().join("stamps")),
            origin: Origin {
                lineage: record.lineage(),
                ancestors: record.ancestors.clone(),
                source: record.source.clone(),
                is_partial,
            },
            ..Scope::default()
        };
        let place = Place::workspace(channel.clone(), record.superuser().filter(|_| is_privileged));
        let state = manager.state().clone();
        let compared = blocking(move |unwanted| {
            let base = base.open()?;
            if !is_partial {
                let history = Journal(state.clone()).history(&scope.origin.lineage, false)?;
                scope.applied = history.applied_anywhere(&scope.origin.ancestors);
            }
            state.in_scratch(|folder| {
                let file = tempfile::tempfile_in(folder)
                    .context(|| format!("cannot keep a diff in {folder:?}"))?;
                compare(&place, &base, &scope, file, state.clone(), unwanted)
            })
        });
        compared.await
    }
}

crate::task::awaitable!(Compare => Diff);
