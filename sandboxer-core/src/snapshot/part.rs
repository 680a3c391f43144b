//! The folders that a snapshot can hold.

use std::path::PathBuf;

use sandboxer_guest::wire::{FolderInfo, Folders};
use serde::{Deserialize, Serialize};

use super::SnapshotStorage;

/// One of the workload's folders. A snapshot's file has these words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Part {
    Workspace,
    Home,
    Tmp,
    VarTmp,
}

impl Part {
    pub const ALL: [Self; 4] = [Self::Workspace, Self::Home, Self::Tmp, Self::VarTmp];

    /// How a result names the folder. The paths in the workspace are relative.
    pub fn shown(self) -> PathBuf {
        match self {
            Self::Workspace => "",
            Self::Home => "~",
            Self::Tmp => "/tmp",
            Self::VarTmp => "/var/tmp",
        }
        .into()
    }

    /// Where the folder is in a sandbox.
    pub fn inside(self, folders: &Folders) -> Option<&FolderInfo> {
        match self {
            Self::Workspace => Some(&folders.workspace),
            Self::Home => folders.home.as_ref(),
            Self::Tmp => Some(&folders.tmp),
            Self::VarTmp => Some(&folders.var_tmp),
        }
    }
}

impl SnapshotStorage {
    /// Where the frozen tree of `part` is, if it has one.
    pub(crate) fn part(&self, part: Part) -> PathBuf {
        match part {
            Part::Workspace => self.tree(),
            Part::Home => self.path().join("home"),
            Part::Tmp => self.path().join("tmp"),
            Part::VarTmp => self.path().join("var-tmp"),
        }
    }

    /// The parts that the snapshot has.
    pub(crate) fn parts(&self) -> Vec<Part> {
        Part::ALL.into_iter().filter(|part| self.part(*part).is_dir()).collect()
    }
}
