//! Sending one symlink as it is.

use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use sandboxer_guest::error::{Context, Fault};
use sandboxer_guest::tree::{Entry, Mtime, Poured, Sink, Source};

/// A folder that holds only a link. A tree cannot start with a link, so this is merged into the folder
/// above the destination.
pub struct LoneLink(std::array::IntoIter<Entry, 3>);

impl LoneLink {
    /// The link at `path` of the host, under `name`.
    pub fn read(path: &Path, name: &OsStr) -> Result<Self, Fault> {
        let action = || format!("cannot read {path:?}");
        let target = path.read_link().context(action)?.into();
        let link = path.symlink_metadata().context(action)?;
        let mtime = Mtime { seconds: link.mtime(), nanos: link.mtime_nsec() as u32 };
        let folder = Entry::Dir { name: Default::default(), mode: 0o755, mtime };
        Ok(Self([folder, Entry::Link { name: name.into(), target, mtime }, Entry::Up].into_iter()))
    }
}

impl Source for LoneLink {
    fn entry(&mut self) -> Result<Entry, Fault> {
        Ok(self.0.next().unwrap_or(Entry::Up))
    }

    fn pour(&mut self, _: &mut dyn Sink) -> Result<Option<Poured>, Fault> {
        Ok(None)
    }
}
