//! What is stored of a group, besides its services' own records.
//!
//! ```text
//! groups/ID/            locked while a service joins
//!     group.json
//!     members/NUMBER    a service's sandbox and its guest. Whoever removes the last one removes the group.
//!     volumes/
//! ```

use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use sandboxer_guest::error::Context;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{
    Durability, GROUPS, Lock, Origin, ProcessStamp, StateDir, parse_versioned, replace_file,
};
use crate::model::{is_random, random};
use crate::{Identity, Result, SandboxId};

const VERSION: u32 = 1;
const PREFIX: &str = "grp-";
const FILE: &str = "group.json";
const MEMBERS: &str = "members";
const VOLUMES: &str = "volumes";

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct GroupRecord {
    version: u32,
    pub name: Option<String>,
    pub identity: Identity,
    /// Until the group is whole: the process that is bringing it up, and its host.
    pub starter: Option<(ProcessStamp, Origin)>,
    pub warnings: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct GroupMember {
    version: u32,
    pub number: u32,
    pub service: String,
    pub sandbox_id: SandboxId,
    /// Its latest guest, if that has a network of its own.
    pub guest: Option<ProcessStamp>,
}

impl GroupMember {
    pub fn new(
        number: u32,
        service: String,
        sandbox_id: SandboxId,
        guest: Option<ProcessStamp>,
    ) -> Self {
        Self { version: VERSION, number, service, sandbox_id, guest }
    }
}

#[derive(Clone)]
pub(crate) struct GroupFolder {
    pub id: String,
    path: PathBuf,
}

impl StateDir {
    /// `None` if `id` cannot be a group's.
    pub(crate) fn group(&self, id: &str) -> Option<GroupFolder> {
        let path = self.path().join(GROUPS).join(id);
        id.strip_prefix(PREFIX).is_some_and(is_random).then(|| GroupFolder { id: id.into(), path })
    }

    pub(crate) fn groups(&self) -> Vec<GroupFolder> {
        let entries = fs::read_dir(self.path().join(GROUPS)).into_iter().flatten().flatten();
        entries.filter_map(|entry| self.group(entry.file_name().to_str()?)).collect()
    }

    /// The lock under which groups are added, and swept.
    pub(crate) async fn lock_groups(&self) -> Result<Lock> {
        Lock::on_path(&self.make(GROUPS)?).await
    }

    /// Adds a group that this process is about to bring up.
    pub(crate) fn new_group(
        &self,
        _lock: &Lock,
        name: Option<String>,
        identity: Identity,
    ) -> Result<(GroupFolder, GroupRecord)> {
        let id = format!("{PREFIX}{:016x}", random()?);
        let group = GroupFolder { path: self.path().join(GROUPS).join(&id), id };
        for name in [MEMBERS, VOLUMES] {
            let made = DirBuilder::new().recursive(true).mode(0o700).create(group.path.join(name));
            made.context(|| format!("cannot make {:?}", group.path))?;
        }
        let process = ProcessStamp::of(std::process::id()).context(|| "cannot read /proc")?;
        let metadata = group.path.metadata().context(|| format!("cannot read {:?}", group.path))?;
        let starter = Some((process, Origin::at(&group.path, &metadata)?));
        let record =
            GroupRecord { version: VERSION, name, identity, starter, warnings: Vec::new() };
        write(&group.path.join(FILE), &record, Durability::Unsynced).map(|()| (group, record))
    }
}

impl GroupFolder {
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn volume(&self, number: usize) -> PathBuf {
        self.path.join(VOLUMES).join(number.to_string())
    }

    /// `None` if the group is gone.
    pub fn read(&self) -> Result<Option<GroupRecord>> {
        read(&self.path.join(FILE))
    }

    /// Stores the record of a group that is whole, so that it and its members outlast a loss of power.
    pub fn commit(&self, record: &GroupRecord) -> Result<()> {
        let members = self.path.join(MEMBERS);
        super::sync_tree(&members, &false.into())
            .context(|| format!("cannot write {members:?}"))?;
        write(&self.path.join(FILE), record, Durability::Synced)
    }

    /// In the order of the compose file.
    pub fn members(&self) -> Result<Vec<GroupMember>> {
        let entries = fs::read_dir(self.path.join(MEMBERS)).into_iter().flatten().flatten();
        let paths = entries.map(|entry| entry.path()).filter(|path| path.extension().is_none());
        let members = paths.filter_map(|path| read(&path).transpose());
        let mut members: Vec<GroupMember> = members.collect::<Result<_>>()?;
        members.sort_by_key(|member| member.number);
        Ok(members)
    }

    pub fn set_member(&self, _lock: &Lock, member: &GroupMember) -> Result<()> {
        let path = self.path.join(MEMBERS).join(member.number.to_string());
        let durability = if path.exists() { Durability::OldOrNew } else { Durability::Unsynced };
        write(&path, member, durability)
    }

    /// Takes a member out, which needs no room on the disk. Says whether that was the last.
    pub fn remove_member(&self, number: u32) -> bool {
        let members = self.path.join(MEMBERS);
        fs::remove_file(members.join(number.to_string())).is_ok() && fs::remove_dir(members).is_ok()
    }
}

fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        bytes => {
            let bytes = bytes.context(|| format!("cannot read {path:?}"))?;
            parse_versioned(&bytes, VERSION, format_args!("{path:?}")).map(Some)
        }
    }
}

fn write(path: &Path, value: &impl Serialize, durability: Durability) -> Result<()> {
    let json = serde_json::json!(value).to_string();
    Ok(replace_file(path, json.as_bytes(), durability)
        .context(|| format!("cannot write {path:?}"))?)
}
