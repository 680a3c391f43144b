//! Which ids of the host stand for the users and groups of an image.

use std::ffi::OsString;
use std::fmt::Write;

use serde::{Deserialize, Serialize};

use crate::layer::Owners;

/// The host's ids for the ids inside, which count from 0.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdMap {
    /// The ranges that user ids are taken from, in order.
    pub users: Vec<IdRange>,
    /// The same for group ids.
    pub groups: Vec<IdRange>,
    /// Whether those are only root's, and all other ids are emulated.
    #[serde(default)]
    pub is_emulated: bool,
}

/// Consecutive ids of the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct IdRange {
    pub first: u32,
    pub count: u32,
}

/// A map, and how to get a user namespace that has it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Mapping {
    pub ids: IdMap,
    pub writer: MapWriter,
}

/// Who has the privilege to write a map.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum MapWriter {
    /// The caller, who is root.
    Root,
    /// Anyone: the map has only the caller's own ids.
    Caller,
    /// `newuidmap` and `newgidmap`, at these paths.
    Programs([OsString; 2]),
}

impl IdMap {
    /// Only root exists inside, and is this user and this group of the host.
    pub fn single(uid: u32, gid: u32) -> Self {
        let only = |first| vec![IdRange { first, count: 1 }];
        Self { users: only(uid), groups: only(gid), is_emulated: false }
    }

    /// How many user ids and group ids exist inside.
    pub fn counts(&self) -> (u32, u32) {
        let count = |ranges: &[IdRange]| ranges.iter().map(|range| range.count).sum();
        (count(&self.users), count(&self.groups))
    }

    /// Whether it takes only one user of the host.
    pub fn has_one_id(&self) -> bool {
        self.counts().0 == 1
    }

    /// What becomes of the owners of files.
    pub fn owners(&self) -> Owners {
        match (self.is_emulated, self.has_one_id()) {
            (true, _) => Owners::Remembered,
            (false, true) => Owners::Dropped,
            (false, false) => Owners::Real,
        }
    }

    /// The text of `uid_map` and of `gid_map`, for ids that count from `first` inside.
    pub fn texts(&self, first: u32) -> [String; 2] {
        [&self.users, &self.groups].map(|ranges| {
            let mut text = String::new();
            let mut inside = first;
            for IdRange { first, count } in ranges {
                let _ = writeln!(text, "{inside} {first} {count}");
                inside += count;
            }
            text
        })
    }
}

/// Whether `id` exists inside, by the text of a `uid_map` or a `gid_map`. Each line of that is the first id
/// inside, the first outside, and a count.
pub fn is_mapped(map: &str, id: u32) -> bool {
    map.lines().any(|line| {
        let numbers: Vec<u64> =
            line.split_whitespace().filter_map(|number| number.parse().ok()).collect();
        matches!(numbers[..], [first, _, count] if (first..first + count).contains(&id.into()))
    })
}
