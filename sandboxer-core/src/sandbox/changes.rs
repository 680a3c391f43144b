//! Asking what has changed in the workspace.

use std::path::{Component, Path, PathBuf};
use std::sync::atomic::AtomicBool;

use sandboxer_guest::error::Context;

use super::Sandbox;

use crate::apply::{History, Journal};
use crate::changes::{Baseline, Origin, Place, RelPath, Scope, compare, sync_times};
use crate::connection::Channel;
use crate::model::options::DiffOptions;
use crate::state::{Folder, Record, StateDir};
use crate::task::blocking;
use crate::{AuditEntry, Diff, Error, Result};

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

    /// Looks only at these files and folders of the workspace. The diff then has no branches.
    pub fn paths(mut self, paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Self {
        self.options.paths.extend(paths.into_iter().map(|path| path.as_ref().into()));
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
                (sandbox.base_of(&storage, record).await?, Some(storage))
            }
        };
        let is_partial = self.options.since.is_some();
        let paths = self.options.paths.iter().map(|path| relative(path, &record.plan.workdir));
        let mut paths = paths.collect::<Result<Vec<_>>>()?;
        if paths.iter().any(Vec::is_empty) {
            paths.clear();
        }
        let mut scope = Scope {
            ignored: self.options.ignored,
            clock_lag: record.clock_lag,
            stamps: (!is_partial).then(|| sandbox.0.folder.changes().join("unchanged")),
            origin: Origin { is_partial, paths, ..origin_of(record, &sandbox.0.folder)? },
            ..Scope::default()
        };
        let place = Place::workspace(channel.clone(), record.superuser().filter(|_| is_privileged));
        let state = manager.state().clone();
        let compared = blocking(move |unwanted| {
            let base = base.open()?;
            if !is_partial {
                let history = history_since_syncs(&state, &base, &mut scope.origin)?;
                scope.applied = history.applied_anywhere(&scope.origin.ancestors);
                scope.applied.retain(|path| scope.origin.covers(path));
            }
            compare_in(&state, &place, &base, &scope, unwanted)
        });
        compared.await
    }
}

crate::task::awaitable!(Compare => Diff);

pub(super) fn origin_of(record: &Record, folder: &Folder) -> Result<Origin> {
    Ok(Origin {
        synced: sync_times(&folder.baseline())?,
        lineage: record.lineage(),
        ancestors: record.ancestors.clone(),
        // The repo may have moved, and left a link.
        source: record
            .source
            .as_ref()
            .map(|source| source.canonicalize().unwrap_or(source.clone())),
        name: record.name.clone(),
        ..Origin::default()
    })
}

/// What the applies of a sandbox and its ancestors have written, as far as it bears on `base`.
pub(super) fn history_since_syncs(
    state: &StateDir,
    base: &Baseline,
    origin: &mut Origin,
) -> Result<History> {
    // A sync may have ended since `origin` was made.
    origin.synced = base.sync_times();
    Ok(Journal(state.clone()).history(&origin.lineage, false)?.of_this_base(origin))
}

/// Compares, and keeps the result in a temporary file.
pub(super) fn compare_in(
    state: &StateDir,
    place: &Place,
    base: &Baseline,
    scope: &Scope,
    unwanted: &AtomicBool,
) -> Result<Diff> {
    state.in_scratch(|folder| {
        let file = tempfile::tempfile_in(folder)
            .context(|| format!("cannot keep a diff in {folder:?}"))?;
        compare(place, base, scope, file, state.clone(), unwanted)
    })
}

/// A path in the workspace as a diff spells it. It is empty for the workspace itself.
fn relative(path: &Path, workdir: &Path) -> Result<RelPath> {
    let below = path.strip_prefix(workdir).unwrap_or(path).components();
    let below: PathBuf = below.filter(|part| *part != Component::CurDir).collect();
    if path.as_os_str().is_empty()
        || below.components().any(|part| !matches!(part, Component::Normal(_)))
    {
        return Err(Error::invalid(format!("{path:?} is not a path in the workspace")));
    }
    Ok(below.into_os_string().into_encoded_bytes())
}
