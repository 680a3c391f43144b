//! Putting the sources of a `COPY` or an `ADD` where Docker puts them.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, Timespec};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::{Metadata, Unpacker, clean, damaged};
use crate::error::{Context, Fault, FaultKind};
use crate::layer::select::{FILES, TREES};
use crate::layer::{Amount, Entry, Owners, Report};

/// Where sources go, and as what.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Placement {
    /// An absolute path. With a slash at its end, it is a folder even if nothing is copied.
    pub to: String,
    /// Whether the tar is an archive of the user's, and not one of [sources](crate::layer::Selection).
    pub is_archive: bool,
    /// `USER` or `USER:GROUP`, for all that is made.
    pub owner: Option<String>,
    /// The mode of all that is copied.
    pub mode: Option<u32>,
    /// Whether a source that is a folder gives `to` its owner and its mode. A `COPY` takes only its contents.
    pub takes_top: bool,
}

/// Adds a tar to `root`. `owner` has the ids that the placement names.
pub fn place(
    tar: impl Read,
    root: &Path,
    placement: &Placement,
    owner: Option<(u32, u32)>,
    owners: Owners,
    limit: Amount,
) -> Result<Report, Fault> {
    let unpacker = Unpacker { root: root.into(), owners, limit, ..Unpacker::default() };
    let action = || format!("cannot copy to {:?}", placement.to);
    let to = unpacker.resolve(&clean(placement.to.as_bytes())).context(action)?;
    let is_folder = placement.to.ends_with('/') || root.join(&to).is_dir();
    let owner = owner.map(|(uid, gid)| (uid.into(), gid.into()));
    let mut placer = Placer { unpacker, placement, to, is_folder, owner, files: 0 };
    let mut is_empty = true;
    super::for_each_entry(tar, |entry, contents| {
        is_empty = false;
        placer.add(entry, contents)
    })?;
    if is_empty && is_folder {
        placer.make_folders(&placer.to.clone()).context(action)?;
    }
    placer.unpacker.finish()
}

struct Placer<'a> {
    unpacker: Unpacker,
    placement: &'a Placement,
    /// With no link in it.
    to: PathBuf,
    is_folder: bool,
    owner: Option<(u64, u64)>,
    /// How many sources were no folders.
    files: usize,
}

impl Placer<'_> {
    fn add(&mut self, entry: &Entry, contents: &mut dyn Read) -> Result<(), Fault> {
        self.unpacker.report.count(entry.size, self.unpacker.limit)?;
        let mut metadata = Metadata::of(entry).map_err(damaged)?;
        metadata.owner = self.owner.unwrap_or(metadata.owner);
        metadata.mode = self.placement.mode.map_or(metadata.mode, Mode::from_raw_mode);
        let named = self.path_of(&clean(&entry.path))?;
        let action = || format!("cannot copy to {:?}", Path::new("/").join(&named));
        let is_folder = entry.kind().is_dir();
        let path = self.make_way(&named, is_folder).context(action)?;
        let found = self.unpacker.root.join(&path).symlink_metadata().ok().map(|it| it.is_dir());
        match (is_folder, found) {
            // The folder that is copied into stays as it is.
            (true, Some(true)) if path == self.to => return Ok(()),
            (true, None)
                if path == self.to && !self.placement.takes_top && !self.placement.is_archive =>
            {
                metadata.owner = self.owner.unwrap_or_default();
                metadata.mode = Mode::from_raw_mode(self.placement.mode.unwrap_or(0o755));
            }
            (true, Some(false)) => return Err(Fault::os(action(), Errno::NOTDIR)),
            (false, Some(true)) => return Err(Fault::os(action(), Errno::ISDIR)),
            _ => {}
        }
        self.unpacker.remember(&path)?;
        let made = self.unpacker.make(entry, contents, &path, metadata, &self.to);
        made.map_err(|error| error.downcast().unwrap_or_else(|error| Fault::os(action(), error)))
    }

    fn path_of(&mut self, name: &Path) -> Result<PathBuf, Fault> {
        let within = |rest: &Path| self.to.iter().chain(rest).collect();
        if self.placement.is_archive {
            return Ok(within(name));
        }
        let Ok(file) = name.strip_prefix(FILES) else {
            self.is_folder = true;
            return Ok(within(name.strip_prefix(TREES).map_err(damaged)?));
        };
        self.files += 1;
        match (self.is_folder, self.files) {
            (true, _) => Ok(within(file)),
            (false, 1) => Ok(self.to.clone()),
            (false, _) => {
                let message =
                    format!("{:?} must end with a slash, to take several files", self.placement.to);
                Err(Fault::new(FaultKind::Invalid, message))
            }
        }
    }

    /// Follows the links on the way to an entry, and for a folder one in its place too, as in `/bin`.
    fn make_way(&mut self, named: &Path, is_folder: bool) -> io::Result<PathBuf> {
        let path = match (named.parent(), named.file_name()) {
            (Some(parent), Some(name)) if !is_folder => self.unpacker.resolve(parent)?.join(name),
            _ => self.unpacker.resolve(named)?,
        };
        self.make_folders(path.parent().unwrap_or(&path)).map(|()| path)
    }

    fn make_folders(&mut self, path: &Path) -> io::Result<()> {
        match self.unpacker.root.join(path).symlink_metadata() {
            Ok(found) if found.is_dir() => return Ok(()),
            Ok(_) => return Err(Errno::NOTDIR.into()),
            Err(_) => self.make_folders(path.parent().ok_or(Errno::NOENT)?)?,
        }
        let now = rustix::time::clock_gettime(rustix::time::ClockId::Realtime);
        let metadata = Metadata {
            mode: Mode::from_raw_mode(0o755),
            owner: self.owner.unwrap_or_default(),
            modified: Timespec { tv_nsec: 0, ..now },
            attributes: Vec::new(),
            has_others: false,
        };
        self.unpacker.make_folder(path, &metadata)
    }
}
