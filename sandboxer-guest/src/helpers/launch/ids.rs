//! User namespaces and their id maps.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::process::{Command, Stdio};

use rustix::process::{Gid, Uid};
use rustix::thread::{CapabilitySet, UnshareFlags};

use crate::error::{Context, Fault, FaultKind};
use crate::plan::ids::{IdMap, MapWriter, Mapping};
use crate::plan::launch::WORKLOAD_ID;
use crate::role::{in_child, wait_for};
use crate::sys;

/// Whether this process may mount without first making a user namespace.
pub fn can_mount() -> bool {
    rustix::thread::capabilities(None)
        .is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_ADMIN))
}

/// Enters a user namespace in which the workload's id stands for the caller's own.
pub fn enter_as_caller() -> Result<(), Fault> {
    let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    enter(&Mapping { ids: IdMap::single(uid, gid), writer: MapWriter::Caller }, WORKLOAD_ID)
}

/// Enters a user namespace with any `map`, as root may.
pub fn enter_with_map(map: &str) -> Result<(), Fault> {
    drop_roots_groups()?;
    enter_mapped_by(|process| write_maps(process, map, map))
}

pub fn drop_roots_groups() -> Result<(), Fault> {
    rustix::thread::set_thread_groups(&[]).context(|| "cannot drop root's groups")
}

/// Enters a user namespace in which the ids of `mapping` count from `first`. The process keeps its own
/// ids on the host until it calls [`assume`].
pub fn enter(Mapping { ids, writer }: &Mapping, first: u32) -> Result<(), Fault> {
    let maps = ids.texts(first);
    let [users, groups] = &maps;
    match writer {
        MapWriter::Caller => {
            unshare_user()?;
            // The kernel takes an unprivileged group map only once `setgroups` is ruled out.
            fs::write("/proc/self/setgroups", "deny")
                .context(|| "cannot map ids in the user namespace")?;
            return write_maps("self", users, groups);
        }
        MapWriter::Root => enter_mapped_by(|process| write_maps(process, users, groups))?,
        MapWriter::Programs(programs) => {
            enter_mapped_by(|process| run_mappers(programs, process, &maps))?
        }
    }
    rustix::thread::set_thread_groups(&[]).context(|| "cannot drop the caller's groups")
}

/// Only a process that stays outside a user namespace has the privilege to map other ids than its own
/// there, so a child calls `map` with the pid of this one.
fn enter_mapped_by(map: impl FnOnce(&str) -> Result<(), Fault>) -> Result<(), Fault> {
    let launcher = std::process::id().to_string();
    let (mut entered, announce) = io::pipe().context(|| "cannot make a pipe")?;
    let mut announce = Some(announce);
    let mapper = in_child(|| {
        // The child's copy of the writing end would keep it from ever seeing the pipe close.
        announce.take();
        // No byte means that the launcher failed, and has said why.
        entered.read_exact(&mut [0]).map_or(Ok(()), |()| map(&launcher))
    })?;
    unshare_user()?;
    announce.map(|mut pipe| pipe.write_all(&[0]));
    if !wait_for(mapper) {
        return Err(Fault::new(FaultKind::Io, "cannot give the sandbox its ids"));
    }
    Ok(())
}

/// Runs `newuidmap` and `newgidmap` side by side. They say on stderr why they fail.
fn run_mappers(programs: &[OsString; 2], process: &str, maps: &[String; 2]) -> Result<(), Fault> {
    let mut children = Vec::new();
    for (program, map) in programs.iter().zip(maps) {
        let mut command = Command::new(program);
        command.arg(process).args(map.split_whitespace());
        let spawned = command.stdin(Stdio::null()).stdout(Stdio::null()).spawn();
        children.push(spawned.context(|| format!("cannot run {program:?}"))?);
    }
    for mut child in children {
        if !child.wait().is_ok_and(|status| status.success()) {
            let message = "/etc/subuid and /etc/subgid must give this user the sandbox's ids";
            return Err(Fault::new(FaultKind::PermissionDenied, message));
        }
    }
    Ok(())
}

/// A user namespace that maps one owner to `host_id`, for an id-mapped mount. A namespace can only
/// be made by entering it, so a child does that, and waits until it has been opened.
pub fn owner_map(uid: u32, gid: u32, host_id: u32) -> Result<OwnedFd, Fault> {
    let (mut near, far) =
        std::os::unix::net::UnixStream::pair().context(|| "cannot make a socket")?;
    let mut far = Some(far);
    let holder = in_child(|| {
        let (Some(mut far), Ok(())) = (far.take(), unshare_user()) else { return Ok(()) };
        let _ = far.write_all(&[0]).and_then(|()| far.read(&mut [0]));
        Ok(())
    })?;
    drop(far);
    let pid = holder.as_raw_pid().to_string();
    let mut open = || {
        near.read_exact(&mut [0]).context(|| "cannot create a user namespace")?;
        write_maps(&pid, &format!("{uid} {host_id} 1"), &format!("{gid} {host_id} 1"))?;
        File::open(format!("/proc/{pid}/ns/user")).context(|| "cannot open a namespace")
    };
    let namespace = open();
    let _ = near.shutdown(std::net::Shutdown::Both);
    wait_for(holder);
    namespace.map(OwnedFd::from)
}

/// Takes `id` as user and group. The launcher has one thread, so the per-thread calls suffice.
pub fn assume(id: u32) -> Result<(), Fault> {
    let (uid, gid) = (Uid::from_raw(id), Gid::from_raw(id));
    // The group first: leaving root gives up the right to change it.
    rustix::thread::set_thread_res_gid(gid, gid, gid)
        .and_then(|()| rustix::thread::set_thread_res_uid(uid, uid, uid))
        .context(|| format!("cannot become user {id}"))
}

fn unshare_user() -> Result<(), Fault> {
    sys::unshare(UnshareFlags::NEWUSER).context(|| "cannot create a user namespace")
}

pub fn write_maps(process: &str, users: &str, groups: &str) -> Result<(), Fault> {
    fs::write(format!("/proc/{process}/uid_map"), users)
        .and_then(|()| fs::write(format!("/proc/{process}/gid_map"), groups))
        .context(|| "cannot map ids in the user namespace")
}
