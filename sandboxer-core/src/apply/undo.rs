//! Taking back the last apply or pull in a folder.

use std::collections::HashSet;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use sandboxer_guest::error::Context;
use sandboxer_guest::plan::apply::NewFile;
use sandboxer_guest::tree::{Pack, Unpack, ancestors, transfer};

use super::check::Wanted;
use super::journal::{Entry, EntryFile, Journal, Purpose, Replaced};
use super::write::Checked;
use super::{ApplyReport, refuse_sandbox_links};
use crate::changes::{Version, to_path};
use crate::state::{StateDir, remove_tree};
use crate::task::{Abandoned, Cancel, blocking, settle};
use crate::{Error, ErrorCode, Result};

/// An undo, from [`Broker::undo`](crate::Broker::undo). Await it.
#[must_use = "nothing happens until it is awaited"]
pub struct Undo<'a> {
    pub(crate) state: &'a StateDir,
    pub(crate) folder: PathBuf,
}

impl Undo<'_> {
    #[tracing::instrument(name = "undo", skip_all)]
    async fn send(self) -> Result<ApplyReport> {
        let journal = Journal(self.state.clone());
        settle(Abandoned::default(), |cancel| undo(journal, self.folder, cancel)).await
    }
}

crate::task::awaitable!(Undo => ApplyReport);

async fn undo(journal: Journal, folder: PathBuf, cancel: Cancel) -> Result<ApplyReport> {
    refuse_sandbox_links(&folder)?;
    let folder = folder.canonicalize().context(|| format!("cannot undo anything in {folder:?}"))?;
    let prepare = {
        let journal = journal.clone();
        blocking(move |unwanted| {
            let (entry_file, entry) = last_in(&journal, &folder)?;
            let (checked, backup) = check(&entry_file, entry, unwanted)?;
            let kept = keep(&journal, &checked)?;
            let paths = checked.changes().into_iter().map(|it| checked.folder.join(it.path));
            journal.forget_found_after(&entry_file, &paths.collect())?;
            Ok((entry_file, checked, backup, kept))
        })
    };
    let (entry_file, checked, backup, kept) = cancel.or(prepare).await?;
    // If the undo is killed, the entry must no longer say that the host has its files.
    let was_finished = entry_file.mark_unfinished()?;
    let written = checked.write(&journal.0, backup, Vec::new(), None).await;
    if written.as_ref().is_err_and(|error| error.code() == ErrorCode::Conflict) {
        kept.as_deref().map(remove_tree).transpose()?;
        if was_finished {
            remove_tree(&entry_file.unfinished())?;
        }
    }
    written?;
    entry_file.remove()?;
    let changes = checked.changes();
    Ok(ApplyReport { folder: checked.folder, changes, kept, ..ApplyReport::default() })
}

/// The latest entry that has written in `folder`, or below it.
fn last_in(journal: &Journal, folder: &Path) -> Result<(EntryFile, Entry)> {
    for entry_file in journal.entry_files().into_iter().rev().take_while(EntryFile::can_be_undone) {
        if let Some(entry) = entry_file.read()?
            && to_path(&entry.folder).starts_with(folder)
            && entry.files.iter().any(|file| !matches!(file.replaced, Replaced::Untouched))
        {
            return Ok((entry_file, entry));
        }
    }
    let message = format!("there is no apply or pull of the last week to undo in {folder:?}");
    Err(Error::new(ErrorCode::FileNotFound, message))
}

/// Checks that `entry` can be undone. Also returns the bundle that holds what is to be put back.
fn check(entry_file: &EntryFile, entry: Entry, unwanted: &AtomicBool) -> Result<(Checked, File)> {
    let action = || format!("cannot read the files that were kept in {:?}", entry_file.backup());
    let has_backup = entry.files.iter().any(|file| matches!(file.replaced, Replaced::File { .. }));
    let backup = File::open(if has_backup { entry_file.backup() } else { "/dev/null".into() });
    let backup = backup.context(action)?;
    let mut wanted = Vec::new();
    for file in entry.files {
        let new = match file.replaced {
            Replaced::Untouched => continue,
            Replaced::Nothing => None,
            Replaced::File { blob, mode, modified } => Some((
                NewFile { blob, mode, modified: Some(modified), same_as: None },
                Version::of(blob, &backup).context(action)?,
            )),
        };
        let accepts = vec![entry.merges.merged.get(&file.path).copied().or(file.left).into()];
        wanted.push(Wanted { path: file.path, new, accepts, inside: None, purpose: Purpose::Copy });
    }
    let checked = Checked::new(to_path(&entry.folder).into(), wanted, false, unwanted);
    let checked = checked.map_err(|error| match error.code() {
        ErrorCode::Conflict => error.with_hint("these came after it; move them away first"),
        _ => error,
    })?;
    Ok((checked, backup))
}

/// Copies what the undo is about to replace, and says where to.
fn keep(journal: &Journal, checked: &Checked) -> Result<Option<PathBuf>> {
    let replaced = checked.replaced();
    if replaced.is_empty() {
        return Ok(None);
    }
    let files: HashSet<_> = replaced.iter().map(|path| to_path(path)).collect();
    let folders: HashSet<_> =
        replaced.iter().flat_map(|path| ancestors(path)).map(to_path).collect();
    let is_needed =
        |path: &Path, is_folder| if is_folder { &folders } else { &files }.contains(path);
    let kept = journal.new_undone()?;
    let mut pack = Pack::filtered(&checked.folder, is_needed).forcing();
    transfer(&mut pack, &mut Unpack::new(&kept)?, |_| Ok(()))?;
    Ok(Some(kept))
}
