//! Bringing what has changed in the source repo into a sandbox.
//!
//! Conflicts are found first. Then come the objects of commits, the files and the branches, and the base moves
//! last. A base that is older than the files makes the
//! host's edits look like the sandbox's, which harms nothing. One that was newer would make them look undone.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;

use sandboxer_guest::error::Context;
use sandboxer_guest::tree::Force;
use sandboxer_guest::tree::bundle::Blob;
use serde::Serialize;

use super::Sandbox;
use super::changes::{compare_in, history_since_syncs, origin_of};
use crate::apply::{Inbound, Incoming, existing_folder, refuse_sandbox_links};
use crate::changes::{Baseline, Place, Refs, RelPath, Scope, synced_path};
use crate::connection::Channel;
use crate::model::lossy;
use crate::model::options::SyncOptions;
use crate::profile::WorkspaceMode;
use crate::state::{Folder, Record, StateDir};
use crate::task::{Cancel, blocking};
use crate::workspace::Selection;
use crate::{Change, Diff, Error, ErrorCode, Result};

/// A sync, from [`Sandbox::sync`]. Await it.
#[must_use = "nothing happens until it is awaited"]
pub struct SyncRepo<'a> {
    sandbox: &'a Sandbox,
    options: SyncOptions,
}

/// What a sync did.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SyncReport {
    /// What was written or deleted in the workspace, sorted by path.
    pub changes: Vec<Change>,
    /// The files in which both sides' changes were merged.
    #[serde(serialize_with = "lossy::all")]
    pub merged: Vec<PathBuf>,
    /// The refs inside that now hold the source's commits.
    pub refs: Vec<String>,
    /// What has changed in the source and was not brought: as in a diff, what git ignores or cannot be read;
    /// and the `.git` of each repository whose commits could not be brought.
    #[serde(serialize_with = "lossy::all")]
    pub omitted: Vec<PathBuf>,
    /// The credentials that were left out, as they are from the first copy.
    pub withheld: Vec<String>,
}

impl Sandbox {
    /// Brings what has changed in the source repo into the workspace, commits included, and moves the diff's base
    /// with it. It makes all of the changes or none, and fails with `conflict` if the sandbox has changed one of
    /// these files too.
    pub fn sync(&self) -> SyncRepo<'_> {
        SyncRepo { sandbox: self, options: SyncOptions::default() }
    }
}

impl SyncRepo<'_> {
    /// Merges a text file that both sides have changed, three ways. It is then a `conflict` only where their
    /// changes overlap.
    pub fn merge(mut self, merge: bool) -> Self {
        self.options.merge = merge;
        self
    }

    #[tracing::instrument(name = "sync", skip_all, fields(sandbox = %self.sandbox.id()))]
    async fn send(self) -> Result<SyncReport> {
        let Self { sandbox, options } = self;
        let synced = sandbox.change(sandbox.entry("sync"), |sandbox, cancel| async move {
            sandbox.explained(sync(&sandbox, options, &cancel).await).await
        });
        synced.await
    }
}

crate::task::awaitable!(SyncRepo => SyncReport);

async fn sync(sandbox: &Sandbox, options: SyncOptions, cancel: &Cancel) -> Result<SyncReport> {
    let record = cancel.or(sandbox.admit()).await?;
    sandbox.must_be_owner("read the source repo")?;
    let source = source_of(&record)?;
    let _lock = cancel.or(sandbox.lock_base()).await?;
    cancel.or(sandbox.own_base(&record)).await?;
    let channel = cancel.or(sandbox.channel(&record)).await?;
    let state = sandbox.0.manager.state();
    let job = Job {
        state: state.clone(),
        folder: sandbox.0.folder.clone(),
        record: Record::clone(&record),
        source: source.clone(),
        channel: channel.clone(),
        merge: options.merge,
    };
    let Prepared { files, mut commits, base, mut report } =
        cancel.or(blocking(move |unwanted| job.prepare(unwanted))).await?;
    cancel.or(commits.bring_objects(state, &source, &channel)).await?;
    files.write(&channel, cancel).await?;
    commits.move_branches(&channel).await?;
    let folder = sandbox.0.folder.clone();
    blocking(move |_| base.finish(&commits.for_base, &folder)).await?;
    report.refs = commits.refs;
    report.omitted.splice(..0, commits.omitted);
    Ok(report)
}

/// The real path of the repo that a sandbox can be synced with.
fn source_of(record: &Record) -> Result<PathBuf> {
    let refuse =
        |why: &str, hint: &str| Err(Error::new(ErrorCode::Unsupported, why).with_hint(hint));
    let Some(source) = record.source.as_deref() else {
        return refuse(
            "the sandbox was not created on a repo of this host",
            "`upload` (`push`) the files",
        );
    };
    if record.profile.workspace.mode == WorkspaceMode::Bind {
        return refuse(
            "a bound folder needs no sync",
            "the sandbox sees the host's changes as they are made",
        );
    }
    if record.base_is_snapshot {
        let why = "the sandbox starts from a snapshot of an earlier release, which does not say what the repo held";
        return refuse(why, "`apply` its work, and create a new sandbox on the repo");
    }
    refuse_sandbox_links(source)?;
    existing_folder(source, Some(source))
}

struct Job {
    state: StateDir,
    folder: Folder,
    record: Record,
    source: PathBuf,
    channel: Channel,
    merge: bool,
}

/// A sync that has found no conflict, and has changed nothing yet.
struct Prepared {
    files: Inbound,
    commits: Incoming,
    base: BaseMove,
    report: SyncReport,
}

/// What the base is to have after a sync.
struct BaseMove {
    base: Baseline,
    files: BTreeMap<RelPath, Option<Blob>>,
    /// It holds the contents of those files.
    diff: Diff,
}

impl BaseMove {
    /// Moves the base to the files, and to `refs`. This blocks.
    fn finish(self, refs: &BTreeMap<RelPath, Refs>, folder: &Folder) -> Result<()> {
        if self.files.is_empty() && refs.is_empty() {
            return Ok(());
        }
        let staged =
            self.base.stage_move(&self.files, &self.diff.held.bundle, refs, &folder.changes());
        let staged = staged.map_err(|error| error.because("the files were synced"))?;
        let moved = staged.persist(synced_path(&folder.baseline())).map_err(|error| error.error);
        Ok(moved.context(|| "the files were synced, but cannot move the diff's base")?)
    }
}

impl Job {
    fn prepare(&self, unwanted: &AtomicBool) -> Result<Prepared> {
        let base = Baseline::open(&self.folder.baseline())?;
        let workspace = &self.record.profile.workspace;
        let selection = Selection::new(&self.source, self.state.path()).resolved();
        let mut selection = selection.without_credentials_but(&workspace.include)?;
        selection.exclude(&workspace.exclude)?;
        let left_out = selection.left_out();

        let mut scope = Scope {
            stamps: Some(self.folder.changes().join("unchanged-in-source")),
            origin: origin_of(&self.record, &self.folder)?,
            source: Some(selection),
            ..Scope::default()
        };
        let history = history_since_syncs(&self.state, &base, &mut scope.origin)?;
        let applied = history.applied_in(&self.source, &scope.origin.ancestors);
        scope.applied = applied.filter(|path| scope.includes(path)).collect();
        let source = Place::Folder(self.source.clone(), Force::No);
        let diff = compare_in(&self.state, &source, &base, &scope, unwanted)?;

        let inside = Place::workspace(self.channel.clone(), None);
        let (files, moves) = Inbound::from_source(&diff, &history, &inside, self.merge, unwanted)?;
        let commits = match &scope.source {
            Some(selection) => Incoming::find(&diff, &base, selection, unwanted)?,
            None => Incoming::default(),
        };
        let report = SyncReport {
            changes: files.changes.clone(),
            merged: files.merged.clone(),
            refs: Vec::new(),
            omitted: diff.omitted.clone(),
            withheld: left_out
                .credentials()
                .iter()
                .map(|path| path.to_string_lossy().into())
                .collect(),
        };
        Ok(Prepared { files, commits, base: BaseMove { base, files: moves, diff }, report })
    }
}
