//! A second copy of the record, for a sandbox whose backend holds something outside its folder.
//!
//! The copy is on the disk before the backend makes anything, so a damaged record orphans no container
//! or machine. It has no handle, which [`Backend::remove`](crate::backend::Backend::remove) does not need.

use std::fs;

use super::{Folder, Record};
use crate::Result;
use crate::state::{Durability, Lock, remove_tree, sync};

const FILE: &str = "record.spare.json";

/// The backends whose sandboxes lie wholly in their folders.
const HOST_BACKENDS: [&str; 3] = ["namespace", "bwrap", "local"];

/// The notes that backends keep while they hold something elsewhere, each with what that is.
const NOTES: [(&str, &str); 3] = [
    ("engine.json", "a container"),
    ("remote.json", "files and services on another machine"),
    ("pod.json", "a pod"),
];

impl Record {
    /// Whether its backend makes something outside the state directory, such as a container.
    pub fn has_outside_resources(&self) -> bool {
        !HOST_BACKENDS.contains(&self.backend.as_str())
    }
}

impl Folder {
    pub fn write_spare(&self, _lock: &Lock, record: &Record) -> Result<()> {
        let mut spare = record.clone();
        // The values may be secret, and a removal does not need them.
        spare.profile.env.clear();
        spare.handle = serde_json::Value::Null;
        self.store(FILE, &spare, Durability::Synced)?;
        // The folder's own name is as new as the copy.
        self.path().parent().map_or(Ok(()), sync).map_err(|error| self.failed("write", error))
    }

    /// `None` if there is no copy, or it is damaged too.
    pub fn read_spare(&self) -> Option<Record> {
        self.parse(&fs::read(self.path().join(FILE)).ok()?).ok()
    }

    pub fn remove_spare(&self) -> Result<()> {
        remove_tree(&self.path().join(FILE))
    }

    /// The name of a file here which shows that something is left outside the folder, and what that is.
    pub fn outside_resource(&self) -> Option<(&'static str, &'static str)> {
        let mut signs = NOTES.into_iter().chain([(FILE, "what its backend made")]);
        signs.find(|(name, _)| self.path().join(name).exists())
    }
}
