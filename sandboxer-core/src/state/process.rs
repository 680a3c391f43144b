//! Naming a process in a way that outlasts its number.

use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::{fs, io};

use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags};
use sandboxer_guest::plan::gateway::NetworkNamespace;
use serde::{Deserialize, Serialize};

pub(crate) use sandboxer_guest::plan::launch::pid_scope;

/// A pid, with all that it takes to tell that process from a later one of the same number.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ProcessStamp {
    pub pid: u32,
    start_time: u64,
    boot_id: String,
    pid_namespace: u64,
}

/// What became of a stamped process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Presence {
    Running,
    Exited,
    /// The machine has been restarted since.
    EarlierBoot,
    /// It was stamped in another pid namespace, or `/proc` cannot be read right now.
    Unknown,
}

impl ProcessStamp {
    pub fn of(pid: u32) -> io::Result<Self> {
        let (boot_id, pid_namespace) = pid_scope()?;
        Ok(Self { pid, start_time: stat(pid)?.start_time, boot_id, pid_namespace })
    }

    /// The PID 1 of the pid namespace with that [`pid_scope`], if it is on this machine and ours to trace.
    pub fn of_init((boot_id, pid_namespace): &(String, u64)) -> Option<Self> {
        pid_scope().ok().filter(|ours| ours.0 == *boot_id && ours.1 != *pid_namespace)?;
        let names = fs::read_dir("/proc").ok()?.flatten().map(|entry| entry.file_name());
        let pids: Vec<u32> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
        let is_it = |pid: &u32| {
            fs::metadata(format!("/proc/{pid}/ns/pid")).is_ok_and(|it| it.ino() == *pid_namespace)
                && fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|status| {
                    status.lines().any(|line| line.starts_with("NSpid:") && line.ends_with("\t1"))
                })
        };
        // Checked again after the stamp, in case the number has passed on between the two.
        Self::of(pids.into_iter().rev().find(is_it)?).ok().filter(|stamp| is_it(&stamp.pid))
    }

    /// Its network namespace, if it runs and is ours to trace.
    pub fn network(&self) -> io::Result<NetworkNamespace> {
        let inode = fs::metadata(format!("/proc/{}/ns/net", self.pid))?.ino();
        // Afterwards, in case the number had passed on.
        match self.presence() {
            Presence::Running => Ok(NetworkNamespace { pid: self.pid, inode }),
            _ => Err(Errno::SRCH.into()),
        }
    }

    pub fn presence(&self) -> Presence {
        match pid_scope() {
            Ok((boot_id, _)) if boot_id != self.boot_id => Presence::EarlierBoot,
            Ok((_, namespace)) if namespace == self.pid_namespace => match stat(self.pid) {
                Ok(stat) if stat.start_time == self.start_time && !stat.exited => Presence::Running,
                Ok(_) => Presence::Exited,
                Err(error) if is_gone(&error) => Presence::Exited,
                Err(_) => Presence::Unknown,
            },
            _ => Presence::Unknown,
        }
    }

    /// Whether the process has begun to exit. It runs none of its own code from then on.
    pub(crate) fn is_exiting(&self) -> bool {
        stat(self.pid).is_ok_and(|stat| stat.start_time == self.start_time && stat.exiting)
    }

    /// A pidfd of the process if it is running, and otherwise what became of it.
    pub fn open(&self) -> Result<OwnedFd, Presence> {
        let pid = Pid::from_raw(self.pid.try_into().unwrap_or(0)).ok_or(Presence::Exited)?;
        let pidfd = rustix::process::pidfd_open(pid, PidfdFlags::empty());
        // Checked after the open: from then on the descriptor cannot come to mean another process.
        match self.presence() {
            Presence::Running => pidfd.map_err(|_| Presence::Unknown),
            gone => Err(gone),
        }
    }
}

fn is_gone(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::NOENT | Errno::SRCH))
}

struct Stat {
    start_time: u64,
    exiting: bool,
    exited: bool,
}

fn stat(pid: u32) -> io::Result<Stat> {
    let stat = fs::read(format!("/proc/{pid}/stat"))?;
    // From the third field on, after a name that may hold anything.
    let fields =
        String::from_utf8_lossy(stat.rsplit(|byte| *byte == b')').next().unwrap_or_default());
    let fields: Vec<_> = fields.split_ascii_whitespace().collect();
    let number = |field: usize| fields.get(field - 3).and_then(|text| text.parse::<u64>().ok());
    let (threads, start_time) = number(20).zip(number(22)).ok_or(Errno::SRCH)?;
    // The kernel's `PF_EXITING`.
    let exiting = number(9).is_some_and(|flags| flags & 4 != 0);
    // A process shows as a zombie as soon as its first thread has ended.
    Ok(Stat { start_time, exiting, exited: matches!(fields[0], "Z" | "X") && threads <= 1 })
}

#[test]
fn a_stamp_fits_one_process_of_one_boot() {
    let ours = ProcessStamp::of(std::process::id()).unwrap();
    assert_eq!(ours.presence(), Presence::Running);
    let reused = ProcessStamp { start_time: ours.start_time + 1, ..ours.clone() };
    assert_eq!(reused.open().unwrap_err(), Presence::Exited);
    let rebooted = ProcessStamp { boot_id: "other".into(), ..ours.clone() };
    assert_eq!(rebooted.open().unwrap_err(), Presence::EarlierBoot);
    assert_eq!(ProcessStamp { pid_namespace: 0, ..ours }.open().unwrap_err(), Presence::Unknown);
}
