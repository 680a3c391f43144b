//! Records whose sandbox is not this state directory's to end: it is on another machine that shares the
//! directory, or the directory is a copy.

use std::fs;

use jiff::Timestamp;
use rustix::fs::{AtFlags, CWD, StatxFlags};
use sandboxer_guest::error::Context;
use sandboxer_guest::plan::launch::AUDIT_LOG;

use super::Manager;
use crate::profile::WorkspaceMode;
use crate::state::{FORMER_HOST, Folder, Location, Origin, RECORD, Record, remove_tree};
use crate::task::blocking;
use crate::{Error, ErrorCode, Result, State, workspace};

impl Record {
    /// Fails if only another machine can act on the sandbox.
    pub fn must_be_on_this_host(&self) -> Result<()> {
        let Some(host) = self.other_host().filter(|_| self.state != State::Destroyed) else {
            return Ok(());
        };
        let message =
            format!("{} is on the host {host:?}, which shares this state directory", self.id);
        Err(Error::new(ErrorCode::Unsupported, message).with_hint(format!(
            "do that there; if that host is gone, or was this one, set {FORMER_HOST} to its name"
        )))
    }
}

impl Manager {
    /// Shows a sandbox as a copy of the state directory has it: nothing runs, and its files can be read
    /// only if they were copied too. Reading any others would stop the original.
    pub fn show_as_copied(&self, folder: &Folder, record: &mut Record) {
        if matches!(record.state, State::Failed | State::Destroyed) {
            return;
        }
        let is_on_this_host =
            record.reachability.workspace_dir.is_some() || record.enforced.image.is_some();
        let has_files = is_on_this_host && record.ready_at.is_some();
        let state = if has_files { State::Stopped } else { State::Failed };
        record.end(state, Some("copied"), birth_of(folder).unwrap_or_else(Timestamp::now));
        self.locate_workspace(record);
    }

    /// Notes the new place of a folder that was moved, so that a copy of it can still be told apart.
    pub fn follow_move(&self, folder: &Folder, record: &mut Record) {
        let Ok(origin) = Origin::of(folder) else { return };
        record.origin = Some(origin);
        self.locate_workspace(record);
        if let Ok(Some(lock)) = folder.try_lock()
            && let Ok(mut stored) = folder.read()
        {
            stored.origin = record.origin.clone();
            self.locate_workspace(&mut stored);
            let _ = folder.write(&lock, &stored);
            if folder.read_spare().is_some() {
                let _ = folder.write_spare(&lock, &stored);
            }
        }
    }

    /// Points a record at the workspace in the folder that it was read from.
    fn locate_workspace(&self, record: &mut Record) {
        if let Ok(backend) = self.backend_for(record)
            && record.reachability.workspace_dir.is_some()
        {
            record.reachability.workspace_dir =
                backend.reachability(&self.context(record)).workspace_dir;
        }
    }

    /// Ends the sandbox and removes what its backend made. Of a copy, it removes only the copied files.
    pub async fn dismantle(&self, folder: &Folder, record: &Record) -> Result<()> {
        record.must_be_on_this_host()?;
        let folder = folder.clone();
        if record.location(&folder) == Location::Copied {
            self.remove_roots(&folder).await?;
            return blocking(move |_| remove_copied_files(&folder)).await;
        }
        self.backend_for(record)?.remove(&self.context(record)).await?;
        folder.remove_spare()?;
        if record.profile.workspace.mode == WorkspaceMode::Bind {
            blocking(move |_| workspace::bound::release(&folder)).await?;
        }
        Ok(())
    }
}

fn remove_copied_files(folder: &Folder) -> Result<()> {
    let action = || format!("cannot read {:?}", folder.path());
    for entry in fs::read_dir(folder.path()).context(action)? {
        let entry = entry.context(action)?;
        if entry.file_name() != AUDIT_LOG && entry.file_name() != RECORD {
            remove_tree(&entry.path())?;
        }
    }
    Ok(())
}

/// On musl, the standard library does not ask for it.
fn birth_of(folder: &Folder) -> Option<Timestamp> {
    let found = rustix::fs::statx(CWD, folder.path(), AtFlags::empty(), StatxFlags::BTIME).ok()?;
    let born = Timestamp::new(found.stx_btime.tv_sec, found.stx_btime.tv_nsec as i32).ok();
    born.filter(|_| found.stx_mask & StatxFlags::BTIME.bits() != 0)
}
