//! The ids of this host that the users of an image can be given.

use std::fs;

use sandboxer_guest::layer::Owners;
use sandboxer_guest::plan::ids::{IdMap, IdRange, MapWriter, Mapping};

use super::find_program;
use super::system::{UNUSED_ID, has_id, unprivileged_id};
use crate::model::Ids;
use crate::profile::IdsChoice;
use crate::{Error, ErrorCode, Result};

/// The ids from root's to that of `nobody`, which every image expects.
const MIN_IDS: u32 = 65_535;
/// How many ids a root caller's sandboxes have.
const IDS_OF_ROOT: u32 = 1 << 24;
/// The kernel takes a map of at most one page.
const MAX_RANGES: usize = 100;

/// The map in which the one user inside is the workload's own user on the host.
pub fn single() -> Result<IdMap> {
    Ok(match unprivileged_id()? {
        Some(id) => IdMap::single(id, id),
        None => {
            let uid = rustix::process::geteuid().as_raw();
            IdMap::single(uid, rustix::process::getegid().as_raw())
        }
    })
}

/// The same map, for a sandbox whose other users are emulated.
pub fn emulated() -> Result<IdMap> {
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let cause = match scope.trim() {
        _ if cfg!(not(target_arch = "x86_64")) => "that is built only for x86-64",
        "3" => "kernel.yama.ptrace_scope forbids all tracing",
        _ => return Ok(IdMap { is_emulated: true, ..single()? }),
    };
    Err(Error::new(ErrorCode::BackendUnavailable, format!("cannot emulate ids: {cause}"))
        .with_hint("get a range of ids, as `sandboxer doctor` says"))
}

/// What a profile's `ids` come to on this host.
pub fn chosen(choice: IdsChoice) -> Result<IdMap> {
    match choice {
        IdsChoice::Auto => range().or_else(|_| emulated()).or_else(|_| single()),
        IdsChoice::Range => range(),
        IdsChoice::Emulated => emulated(),
        IdsChoice::Single => single(),
    }
}

pub fn kind_of(ids: &IdMap) -> Ids {
    match ids.owners() {
        Owners::Real => Ids::Range,
        Owners::Remembered => Ids::Emulated,
        Owners::Dropped => Ids::Single,
    }
}

/// The map in which root is that same user, and the others are ids that no person has.
pub fn range() -> Result<IdMap> {
    if rustix::process::geteuid().is_root() {
        if !has_id(UNUSED_ID) || !has_id(UNUSED_ID + IDS_OF_ROOT - 1) {
            return Err(no_range("this user namespace has no ids to spare", "run outside it"));
        }
        let ranges = vec![IdRange { first: UNUSED_ID, count: IDS_OF_ROOT }];
        return Ok(IdMap { users: ranges.clone(), groups: ranges, is_emulated: false });
    }
    let mut ids = single()?;
    ids.users.extend(subordinate("/etc/subuid")?);
    ids.groups.extend(subordinate("/etc/subgid")?);
    mapping(ids).map(|mapping| mapping.ids)
}

/// `ids`, with the way in which this process can have a user namespace with them.
pub fn mapping(ids: IdMap) -> Result<Mapping> {
    let writer = if unprivileged_id()?.is_some() {
        MapWriter::Root
    } else if ids.has_one_id() {
        MapWriter::Caller
    } else if rustix::thread::no_new_privs() == Ok(true) {
        let cause = "this process has `no_new_privs`, under which `newuidmap` has no privilege";
        return Err(no_range(cause, "start it without that"));
    } else {
        let find = |name| {
            let missing = || {
                no_range(
                    &format!("there is no `{name}` on PATH"),
                    "`sudo apt install uidmap`, or on Fedora `sudo dnf install shadow-utils`",
                )
            };
            find_program(name).map(Into::into).ok_or_else(missing)
        };
        MapWriter::Programs([find("newuidmap")?, find("newgidmap")?])
    };
    Ok(Mapping { ids, writer })
}

fn no_range(cause: &str, fix: &str) -> Error {
    Error::new(ErrorCode::BackendUnavailable, format!("cannot have a range of ids: {cause}"))
        .with_hint(fix)
}

/// The caller's ranges in `/etc/subuid` or `/etc/subgid`. Both are keyed by the user.
fn subordinate(path: &str) -> Result<Vec<IdRange>> {
    let uid = rustix::process::geteuid().as_raw().to_string();
    let passwd = fs::read_to_string("/etc/passwd").unwrap_or_default();
    let row = passwd.lines().find(|row| row.split(':').nth(2) == Some(&uid));
    // An account from a directory service has no row.
    let name = row.and_then(|row| row.split(':').next()).map(String::from);
    let name = name.or_else(|| std::env::var("USER").ok()).unwrap_or(uid.clone());

    let ranges = ranges_of(&fs::read_to_string(path).unwrap_or_default(), &[&name, &uid]);
    let count: u32 = ranges.iter().map(|range| range.count).sum();
    if count < MIN_IDS {
        return Err(no_range(
            &format!("{path} gives {name} {count} ids, and an image needs {MIN_IDS}"),
            &format!(
                "`sudo usermod --add-subuids 200000-265535 --add-subgids 200000-265535 {name}`, \
                 with a range that nobody in /etc/subuid has"
            ),
        ));
    }
    Ok(ranges)
}

/// The ranges of the lines `OWNER:FIRST:COUNT`. The kernel refuses two that overlap.
fn ranges_of(table: &str, owners: &[&str]) -> Vec<IdRange> {
    let parse = |line: &str| {
        let [owner, first, count] = line.trim().split(':').collect::<Vec<_>>()[..] else {
            return None;
        };
        let range = IdRange { first: first.parse().ok()?, count: count.parse().ok()? };
        let fits = range.count > 0 && range.first.checked_add(range.count).is_some();
        (owners.contains(&owner) && fits).then_some(range)
    };
    let mut ranges: Vec<IdRange> = Vec::new();
    for range in table.lines().filter_map(parse) {
        let overlaps = |other: &IdRange| {
            range.first < other.first + other.count && other.first < range.first + range.count
        };
        if !ranges.iter().any(overlaps) && ranges.len() < MAX_RANGES {
            ranges.push(range);
        }
    }
    ranges
}

#[test]
fn the_ranges_of_a_user_are_found_by_name_or_number_and_never_overlap() {
    let table = "bob:1:5\nann:100:10\r\n# note\n1000:200:10\nann:105:10\nann:4294967290:9\nann:x:1";
    let expected = [IdRange { first: 100, count: 10 }, IdRange { first: 200, count: 10 }];
    assert_eq!(ranges_of(table, &["ann", "1000"]), expected);
}
