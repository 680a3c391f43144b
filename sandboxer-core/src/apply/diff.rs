//! Making a folder of the host match a sandbox.

use std::collections::{BTreeSet, HashSet};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use sandboxer_guest::error::Context;
use sandboxer_guest::plan::apply::NewFile;
use sandboxer_guest::tree::bundle::Blob;
use sandboxer_guest::tree::inventory::Kind;
use sandboxer_guest::tree::{Force, Mtime, ancestors};

use super::check::{self, Wanted};
use super::commits::Repository;
use super::git_dirs::{self, is_work_tree};
use super::journal::{Applied, History, Journal, Purpose};
use super::three_way::Common;
use super::write::{Checked, umask};
use super::{ApplyReport, links, refuse_sandbox_links};
use crate::changes::{Contents, Delta, Known, Place, Refs, RelPath, View, to_path};
use crate::task::{Abandoned, Cancel, blocking, settle};
use crate::{AuditEntry, Diff, Error, ErrorCode, Result};

/// An apply, from [`Diff::apply`] or [`Diff::apply_to_source`]. Await it.
///
/// It makes all of the changes or none, and never writes a file in `.git` or through a link. Once it has
/// begun to write it runs to its end, even if this process is killed.
#[must_use = "nothing happens until it is awaited"]
pub struct Apply<'a> {
    diff: &'a Diff,
    folder: Option<PathBuf>,
    options: Options,
}

#[derive(Clone, Copy, Default)]
struct Options {
    dry_run: bool,
    merge: bool,
    only_commits: bool,
}

impl Diff {
    /// Makes a folder of the host match the sandbox, and brings its branches to
    /// `refs/remotes/sandboxer/NAME/`. It also takes back what an earlier apply wrote and the sandbox has
    /// since undone. It fails with `conflict` if the host has its own changes to one of these paths.
    pub fn apply(&self, folder: impl AsRef<Path>) -> Apply<'_> {
        Apply { diff: self, folder: Some(folder.as_ref().into()), options: Options::default() }
    }

    /// Like [`Self::apply`], in the repo that the sandbox, or the first of its ancestors, was created on.
    pub fn apply_to_source(&self) -> Apply<'_> {
        Apply { diff: self, folder: None, options: Options::default() }
    }
}

impl Apply<'_> {
    /// Only checks, and says what would be done.
    pub fn dry_run(mut self, dry_run: bool) -> Self {
        self.options.dry_run = dry_run;
        self
    }

    /// Keeps the host's own changes. A text file that both sides have changed is merged three ways, and is a
    /// `conflict` only where their changes overlap.
    pub fn merge(mut self, merge: bool) -> Self {
        self.options.merge = merge;
        self
    }

    /// Brings the commits, and writes no file.
    pub(crate) fn only_commits(mut self) -> Self {
        self.options.only_commits = true;
        self
    }

    #[tracing::instrument(name = "apply", skip_all)]
    async fn send(self) -> Result<ApplyReport> {
        let Self { diff, folder, options } = self;
        let origin = &diff.held.contents.origin;
        let Some(folder) = folder.or_else(|| origin.source.clone()) else {
            return Err(Error::invalid("the sandbox was not created on a repo of this host")
                .with_hint("name the folder to apply its changes to"));
        };
        // The host would get a part of a file's changes, and the next merge or sync take that for all of them.
        if options.merge && origin.is_partial {
            return Err(Error::invalid("the changes since a snapshot cannot be merged")
                .with_hint("merge the whole diff, or narrow it with `paths` (`--path`)"));
        }
        // A diff outlasts its sandbox, and so may have no log to write to.
        let logged =
            origin.lineage.first().filter(|_| !options.dry_run && !options.only_commits).and_then(
                |id| {
                    let host_path = Some(AuditEntry::text(&folder));
                    let entry = AuditEntry { host_path, ..AuditEntry::new("apply", None) };
                    diff.held.state.folder(id.clone()).begin_change(entry).ok()
                },
            );
        let diff = diff.clone();
        settle(Abandoned::default(), |cancel| async move {
            let applied = apply(&diff, &folder, options, &cancel).await;
            match logged {
                Some(pending) => pending.end(applied),
                None => applied,
            }
        })
        .await
    }
}

crate::task::awaitable!(Apply => ApplyReport);

async fn apply(
    diff: &Diff,
    folder: &Path,
    options: Options,
    cancel: &Cancel,
) -> Result<ApplyReport> {
    let dry_run = options.dry_run;
    let state = &diff.held.state;
    let contents = &diff.held.contents;
    refuse_sandbox_links(folder)?;
    let folder = super::existing_folder(folder, contents.origin.source.as_deref())?;
    cancel.or(refuse_wrong_level(diff, &folder)).await?;
    let check = {
        let diff = diff.clone();
        let folder = folder.clone();
        blocking(move |unwanted| check(&diff, folder, options, unwanted))
    };
    let Prepared { checked, history, skipped, bundle } = cancel.or(check).await?;
    let skipped = skipped.iter().map(|dir| to_path(dir).join(""));
    let mut report = ApplyReport {
        changes: checked.changes(),
        merged: checked.merged(),
        omitted: skipped
            .chain(diff.omitted.iter().filter(|_| !options.only_commits).cloned())
            .collect(),
        folder,
        ..ApplyReport::default()
    };
    cancel.check()?;

    // Before the files: the repository's config may include one of those.
    let mut commits = Vec::new();
    for moved in &contents.commits {
        let brought = match Repository::taking(state, &report.folder, moved)? {
            Some(repository) => repository.bring(diff, moved, dry_run).await?,
            None => Refs::new(),
        };
        if brought.len() < moved.refs.len() {
            report.omitted.insert(0, to_path(&moved.top).join(".git"));
        }
        commits.extend(brought.values().filter(|id| !history.has_commit(id)).cloned());
        report.refs.extend(brought.into_keys());
    }
    if dry_run {
        return Ok(report);
    }

    let journal = Journal(state.clone());
    // `gc` takes an apply for the choice of what to keep of the files.
    let kind = if options.only_commits { "pull" } else { "apply" };
    let entry_file = journal.new_entry_file(&contents.origin.lineage[0], kind)?;
    let checked = Arc::new(checked);
    let record = {
        let checked = Arc::clone(&checked);
        let entry_file = entry_file.clone();
        let sandbox = state.folder(contents.origin.lineage[0].clone());
        let ancestors = contents.origin.ancestors.clone();
        let diff = diff.clone();
        blocking(move |unwanted| {
            journal.expire();
            let applied = history.applied_to(&checked.folder, &ancestors).own;
            let is_unrecorded = |wanted: &Wanted| {
                wanted.purpose.is_take_back()
                    || applied.get(&wanted.path[..]) != Some(&checked.sent(wanted))
            };
            sandbox.with_reserve(|| {
                checked.record(
                    &entry_file,
                    commits.clone(),
                    &diff.held.contents.origin,
                    Some(&diff),
                    is_unrecorded,
                    unwanted,
                )
            })
        })
    };
    record.await?;
    checked.write(state, bundle, private_folders(contents, &report), Some(&entry_file)).await?;
    Ok(report)
}

/// An apply that may go ahead.
struct Prepared {
    checked: Checked,
    history: History,
    /// The git directories that are left as they are.
    skipped: BTreeSet<RelPath>,
    /// It holds the new contents.
    bundle: File,
}

/// Checks `diff` against `folder`, and merges what is to be merged.
fn check(
    diff: &Diff,
    folder: PathBuf,
    options: Options,
    unwanted: &AtomicBool,
) -> Result<Prepared> {
    let state = &diff.held.state;
    let contents = &diff.held.contents;
    let history = Journal(state.clone())
        .history(&contents.origin.lineage, true)?
        .of_this_base(&contents.origin);
    let Applied { own: applied, not_inherited } =
        history.applied_to(&folder, &contents.origin.ancestors);
    let mut left = history.left_in(&folder);
    let common = Common { diff, history: &history, applied: &applied };
    if !contents.origin.is_partial && !options.only_commits {
        let known: HashSet<_> = contents.deltas.iter().map(|delta| &delta.path[..]).collect();
        let unread: HashSet<_> = contents.omitted.iter().map(|path| &path[..]).collect();
        if applied.keys().any(|path| {
            contents.origin.covers(path) && !known.contains(path) && !unread.contains(path)
        }) {
            let message =
                format!("nothing was written: a later diff has been applied to {folder:?}");
            return Err(Error::new(ErrorCode::Conflict, message).with_hint("take a new diff"));
        }
    }

    let first_names: HashSet<_> =
        contents.deltas.iter().filter_map(|it| it.same_as.as_ref()).collect();
    let mask = umask();
    let mut wanted = Vec::new();
    for delta in contents.deltas.iter().filter(|_| !options.only_commits) {
        // The sandbox has nothing new here, so whatever the host has is the merge.
        if options.merge && common.version(delta)? == diff.version_of(delta.new)? {
            continue;
        }
        let is_taken_back = !delta.is_change && applied.contains_key(&delta.path[..]);
        if delta.is_change || is_taken_back || first_names.contains(&delta.path) {
            let displaces = not_inherited.contains_key(&delta.path[..]);
            // A merge keeps what an ancestor has done since they parted.
            let earlier =
                left.remove(to_path(&delta.path)).filter(|_| !(options.merge && displaces));
            let earlier = earlier.unwrap_or_default();
            wanted.push(wanted_of(diff, delta, earlier, displaces, mask)?);
        }
    }
    let paths: Vec<_> = wanted.iter().map(|it| &it.path).collect();
    check::paths(&folder, paths.iter().copied(), &state.with_neighbours())?;
    let skipped = git_dirs::among(&folder, &paths)?;
    wanted.retain(|it| !git_dirs::covers(&skipped, &it.path));
    let owner = format!("{folder:?}");
    let place = Place::Folder(folder.clone(), Force::Yes);
    let view = &mut View::new(&place, unwanted);
    let mut checked = Checked::look(view, folder, wanted, false)?;
    let bundle = match checked.refuse_conflicts(&owner) {
        Ok(()) => diff.held.bundle.try_clone(),
        Err(_) if options.merge => checked.merge(&common, view, &owner, state.path())?.seal(&()),
        Err(error) => {
            return Err(error.with_hint("keep both sides' changes with `merge` (`--merge`)"));
        }
    };
    let bundle = bundle.context(|| "cannot keep the new files")?;
    checked.keep_modes();
    Ok(Prepared { checked, history, skipped, bundle })
}

/// What the path of `delta` is to hold. `earlier` is what applies and pulls have left at its path.
fn wanted_of(
    diff: &Diff,
    delta: &Delta,
    earlier: Vec<Known>,
    displaces: bool,
    umask: u32,
) -> Result<Wanted> {
    let new_file = |blob: Blob| NewFile {
        blob,
        mode: delta.mode & !umask,
        modified: (blob.kind == Kind::Link).then_some(links::SANDBOX_MTIME),
        same_as: delta.same_as.clone(),
    };
    let purpose = if delta.is_change {
        Purpose::Change { written: delta.written, displaces }
    } else {
        Purpose::TakeBack
    };
    let mut accepts = earlier;
    accepts.push(diff.version_of(delta.old)?.into());
    accepts.extend(&delta.copied);
    Ok(Wanted {
        path: delta.path.clone(),
        new: delta.new.map(new_file).zip(diff.version_of(delta.new)?),
        accepts,
        inside: Some(delta.path.clone()),
        purpose,
    })
}

/// The folders above new files that must not be made as open as the umask allows.
fn private_folders(
    contents: &Contents,
    report: &ApplyReport,
) -> Vec<(RelPath, u32, Option<Mtime>)> {
    let added = report.changes.iter().filter(|change| change.kind == crate::ChangeKind::Added);
    let needed: HashSet<_> =
        added.flat_map(|change| ancestors(change.path.as_os_str().as_encoded_bytes())).collect();
    let mask = umask();
    let folders = contents.private_folders.iter().filter(|(path, _)| needed.contains(&path[..]));
    folders.map(|(path, mode)| (path.clone(), (mode | 0o700) & !mask, None)).collect()
}

/// Refuses a folder that lies below or above the one that the paths of the diff start from.
async fn refuse_wrong_level(diff: &Diff, folder: &Path) -> Result<()> {
    let contents = &diff.held.contents;
    let refuse = |top: &Path| {
        let message = format!("the paths of the diff start at {top:?}, and not at {folder:?}");
        Err(Error::invalid(message).with_hint(format!("apply it to {top:?}")))
    };
    if let Some(source) = contents.origin.source.as_deref().filter(|source| *source != folder) {
        let is_below = folder.starts_with(source) && !is_work_tree(folder);
        let is_around = source.ancestors().find(|it| is_work_tree(it)) == Some(folder);
        if is_below || is_around {
            return refuse(source);
        }
    }
    // In another clone of the same project.
    if let Some(top) = folder.ancestors().find(|it| is_work_tree(it)).filter(|top| *top != folder)
        && let Some(commit) = &contents.base_commit
        && let Some(repository) = Repository::open(&diff.held.state, top, b"")?
        && repository.has(commit).await
    {
        return refuse(top);
    }
    Ok(())
}
