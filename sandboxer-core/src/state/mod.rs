//! The state directory. There is no daemon: these files are all that processes share.
//!
//! ```text
//! guests/DIGEST             the guest's executable
//! sandboxes/ID/             locked with flock while its record changes
//!     record.json           replaced atomically
//!     record.spare.json     a copy, while the backend holds something outside this folder
//!     audit.jsonl           only appended to
//!     changes/              what its diffs start from
//!     ...                   whatever the backend keeps
//! snapshots/                see `crate::snapshot`
//! images/                   see `crate::image`
//! groups/                   see `group`
//! journal/                  see `crate::apply`
//! ```

mod audit;
mod durable;
mod folder;
mod group;
mod guests;
mod image_command;
mod label;
mod lock;
mod origin;
mod plan;
mod process;
mod record;
mod service;
mod shown;
mod versioned;

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use sandboxer_guest::error::Context;

use crate::model::xdg_dir;
use crate::{Error, ErrorCode, Result, SandboxId};

pub(crate) use audit::Pending;
pub use audit::{AuditEntries, AuditEntry};
pub(crate) use durable::{Durability, replace_file, sync, sync_tree};
pub(crate) use folder::{Folder, remove_tree};
pub(crate) use group::{GroupFolder, GroupMember, GroupRecord};
pub use image_command::ImageCommand;
pub(crate) use lock::Lock;
pub(crate) use origin::{FORMER_HOST, Location, Origin};
pub use plan::Plan;
pub(crate) use process::{Presence, ProcessStamp, pid_scope};
pub(crate) use record::{Ancestor, Base, FILE as RECORD, Gateway, Record, RecordCache};
pub(crate) use service::{CommandOptions, Service};
pub(crate) use shown::{HostTools, Shown, What};
pub(crate) use versioned::parse_versioned;

pub(crate) const SANDBOXES: &str = "sandboxes";
const GUESTS: &str = "guests";
/// The file among the guests that holds room for a full disk.
const RESERVE: &str = "reserve";
pub(crate) const SNAPSHOTS: &str = "snapshots";
pub(crate) const IMAGES: &str = "images";
const GROUPS: &str = "groups";
pub(crate) const MACHINES: &str = "machines";
pub(crate) const JOURNAL: &str = "journal";
/// The owner service keeps the hashes of its tokens here.
const TOKENS: &str = "tokens";

/// All that we keep in a state directory.
pub(crate) const FOLDERS: [&str; 8] =
    [SANDBOXES, GUESTS, SNAPSHOTS, IMAGES, GROUPS, MACHINES, JOURNAL, TOKENS];

/// Where state is kept if the caller does not say, best first.
fn usual_paths() -> impl Iterator<Item = PathBuf> {
    let from_env = std::env::var_os("SANDBOXER_STATE_DIR").filter(|path| !path.is_empty());
    from_env.map(crate::model::at_home).into_iter().chain(xdg_dir("XDG_STATE_HOME", ".local/state"))
}

/// A state directory: the files that all processes which use its sandboxes share.
#[derive(Clone, Debug)]
pub struct StateDir(PathBuf);

impl StateDir {
    /// Opens `chosen`, or the default. Nothing is made on the disk until the first sandbox is.
    pub(crate) fn open(chosen: Option<PathBuf>) -> Result<Self> {
        let path = chosen.map(crate::model::at_home).or_else(|| usual_paths().next()).ok_or_else(
            || {
                Error::invalid("there is no home folder to keep state in")
                    .with_hint("set SANDBOXER_STATE_DIR")
            },
        )?;
        let path =
            std::path::absolute(&path).context(|| format!("cannot keep state in {path:?}"))?;
        if path.to_str().is_none() {
            return Err(Error::invalid(format!("the state directory {path:?} is not valid UTF-8")));
        }
        let state = Self(path);
        state.check_private()?;
        Ok(state)
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }

    /// This path, and those of the user's other state directories that can be known of.
    pub(crate) fn with_neighbours(&self) -> Vec<PathBuf> {
        let others = usual_paths().filter(|path| *path != self.0);
        [self.0.clone()].into_iter().chain(others).collect()
    }

    /// Refuses a directory that others may write: they could choose which program we run or kill.
    fn check_private(&self) -> Result<()> {
        let us = rustix::process::geteuid().as_raw();
        let refuse = |path: &Path| {
            let message =
                format!("{path:?} cannot hold state: another user owns it or may write to it");
            Err(Error::new(ErrorCode::PermissionDenied, message)
                .with_hint("set SANDBOXER_STATE_DIR to a folder of your own, with mode 0700"))
        };
        if let Ok(root) = fs::metadata(&self.0) {
            let open_to_all = root.mode() & 0o1002 == 0o002;
            if open_to_all || ![us, 0].contains(&root.uid()) {
                return refuse(&self.0);
            }
        }
        for path in FOLDERS.map(|name| self.0.join(name)) {
            if fs::symlink_metadata(&path).is_ok_and(|it| it.uid() != us || it.mode() & 0o022 != 0)
            {
                return refuse(&path);
            }
        }
        Ok(())
    }

    /// The path of one of our folders, which is made if it is missing.
    pub(crate) fn make(&self, name: &str) -> Result<PathBuf> {
        let path = self.0.join(name);
        if !path.is_dir() {
            // An empty folder was made for us. One that holds anything else is not ours to close.
            if fs::read_dir(&self.0).is_ok_and(|mut entries| entries.next().is_none())
                && fs::metadata(&self.0).is_ok_and(|it| it.mode() & 0o1000 == 0)
            {
                let _ = fs::set_permissions(&self.0, fs::Permissions::from_mode(0o700));
            }
            let made = DirBuilder::new().recursive(true).mode(0o700).create(&path);
            made.context(|| format!("cannot make the state directory {:?}", self.0))?;
        }
        self.check_private()?;
        Ok(path)
    }

    /// Gives `work` a folder for temporary files: the state directory, or the system's if that is full.
    pub(crate) fn in_scratch<T>(&self, mut work: impl FnMut(&Path) -> Result<T>) -> Result<T> {
        match self.make(JOURNAL).and_then(|_| work(&self.0)) {
            Err(full) if full.code() == ErrorCode::NoSpace => {
                work(&std::env::temp_dir()).or(Err(full))
            }
            done => done,
        }
    }

    pub(crate) fn folder(&self, id: SandboxId) -> Folder {
        Folder::new(self.0.join(SANDBOXES).join(id.as_str()), id)
    }

    /// An empty, locked folder under a new id.
    pub(crate) async fn new_folder(&self) -> Result<(Folder, Lock)> {
        self.make(SANDBOXES)?;
        loop {
            let folder = self.folder(SandboxId::random()?);
            let made = DirBuilder::new().mode(0o700).create(folder.path());
            made.context(|| format!("cannot write in the state directory {:?}", self.0))?;
            match folder.lock().await {
                // Until it is locked, `gc` cannot tell it from what a crash left.
                Err(error) if error.code() == ErrorCode::SandboxNotFound => {}
                locked => return Ok((folder, locked?)),
            }
        }
    }

    pub(crate) fn folders(&self) -> Result<Vec<Folder>> {
        let entries = match fs::read_dir(self.0.join(SANDBOXES)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => {
                entries.context(|| format!("cannot read the state directory {:?}", self.0))?
            }
        };
        let ids = entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        Ok(ids.map(|id| self.folder(id)).collect())
    }
}
