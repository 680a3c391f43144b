//! The guest's descendants, as `/proc` shows them.

use std::collections::HashMap;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use rustix::process::{Gid, Pid, Uid};
use rustix::thread::{set_thread_res_gid, set_thread_res_uid};

use crate::sys;

pub fn visit_all(member: impl FnMut(&Process)) {
    visit(|_| true, member)
}

/// Shows `member` the descendants that `belongs` picks, with their own descendants, parents first.
pub fn visit(belongs: impl Fn(&Process) -> bool, mut member: impl FnMut(&Process)) {
    let mut children = HashMap::<Pid, Vec<Process>>::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        if let Some(process) = entry.file_name().to_str().and_then(Process::read) {
            children.entry(process.parent).or_default().push(process);
        }
    }
    let mut pending = vec![(rustix::process::getpid(), false)];
    while let Some((parent, parent_belongs)) = pending.pop() {
        for process in children.remove(&parent).unwrap_or_default() {
            let belongs = parent_belongs || belongs(&process);
            if belongs {
                member(&process);
            }
            pending.push((process.pid, belongs));
        }
    }
}

#[derive(Clone)]
pub struct Process {
    pub pid: Pid,
    pub parent: Pid,
    pub group: Pid,
    pub session: Pid,
    pub threads: u64,
    /// The bytes that it has in memory.
    pub resident: u64,
    /// With that of the children that it has waited for.
    pub cpu_time: Duration,
}

/// The time of the commands and orphans that the guest has waited for.
pub fn reaped_cpu_time() -> Duration {
    ticks(&fields("/proc/self/stat".as_ref()).unwrap_or_default(), 13..15)
}

/// The sum of some fields of a `stat` file that count clock ticks.
fn ticks(fields: &str, range: Range<usize>) -> Duration {
    let counts = fields.split_ascii_whitespace().skip(range.start).take(range.len());
    let sum: u64 = counts.filter_map(|count| count.parse::<u64>().ok()).sum();
    Duration::from_millis(sum * 1000 / sys::ticks_per_second())
}

impl Process {
    fn read(name: &str) -> Option<Self> {
        let pid = parse_pid(name)?;
        let fields = fields(format!("/proc/{name}/stat").as_ref())?;
        let mut ids = fields.split_ascii_whitespace().skip(1).map(parse_pid);
        let parent = ids.next()??;
        // A group or a session that began outside this pid namespace has no number in it.
        let group = ids.next()?.unwrap_or(Pid::INIT);
        let session = ids.next()?.unwrap_or(Pid::INIT);
        let threads = fields.split_ascii_whitespace().nth(17)?.parse().ok()?;
        let pages: u64 = fields.split_ascii_whitespace().nth(21)?.parse().ok()?;
        let resident = pages * sys::page_size();
        Some(Self {
            pid,
            parent,
            group,
            session,
            threads,
            resident,
            cpu_time: ticks(&fields, 11..15),
        })
    }

    /// Its part of the memory that no file backs. A process that hides this is taken to share nothing.
    pub fn share_of_memory(&self) -> u64 {
        let sum = |text: String, keys: [&str; 2]| {
            let values =
                text.lines().filter_map(|line| keys.iter().find_map(|key| line.strip_prefix(key)));
            values
                .filter_map(|value| value.split_whitespace().next()?.parse::<u64>().ok())
                .reduce(|a, b| a + b)
        };
        let read = |file| self.inspect(file, |path| fs::read_to_string(path)).ok();
        let shared = read("smaps_rollup").and_then(|text| sum(text, ["Pss_Anon:", "Pss_Shmem:"]));
        shared.or_else(|| sum(read("status")?, ["RssAnon:", "RssShmem:"])).unwrap_or(0) << 10
    }

    /// Its real user.
    pub fn uid(&self) -> Option<Uid> {
        let status = fs::read(format!("/proc/{}/status", self.pid.as_raw_pid())).ok()?;
        let status = String::from_utf8_lossy(&status);
        let ids = status.lines().find_map(|line| line.strip_prefix("Uid:"))?;
        ids.split_ascii_whitespace().next()?.parse().ok().map(Uid::from_raw)
    }

    /// Whether each of its threads is stopped or dead.
    pub fn is_still(&self) -> bool {
        self.thread_states().all(|state| matches!(state, 'T' | 't' | 'Z' | 'X'))
    }

    /// Whether any of its threads runs, or waits for a processor or a disk.
    pub fn is_busy(&self) -> bool {
        self.thread_states().any(|state| matches!(state, 'R' | 'D'))
    }

    /// Whether its stdin is a pipe.
    pub fn is_filter(&self) -> bool {
        let stdin = self.inspect("fd/0", |path| fs::read_link(path));
        stdin.is_ok_and(|target| target.as_os_str().as_encoded_bytes().starts_with(b"pipe:"))
    }

    /// The text of its `io` file.
    pub fn io_counts(&self) -> Option<String> {
        self.inspect("io", |path| fs::read_to_string(path)).ok()
    }

    /// Reads a file of its folder that is for a tracer. A guest that is root may not trace, and so
    /// the kernel shows it those only as the process's own user.
    fn inspect<T>(&self, file: &str, read: fn(&Path) -> io::Result<T>) -> io::Result<T> {
        let folder = Path::new("/proc").join(self.pid.as_raw_pid().to_string());
        let found = read(&folder.join(file));
        if found.is_ok() || !rustix::process::geteuid().is_root() {
            return found;
        }
        let owner = fs::metadata(&folder)?;
        let own_group = rustix::process::getegid();
        let became_owner = set_thread_res_gid(None, Gid::from_raw(owner.gid()), None)
            .and_then(|()| set_thread_res_uid(None, Uid::from_raw(owner.uid()), None));
        let found = read(&folder.join(file));
        set_thread_res_uid(None, Uid::ROOT, None)?;
        set_thread_res_gid(None, own_group, None)?;
        became_owner?;
        found
    }

    fn thread_states(&self) -> impl Iterator<Item = char> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.pid.as_raw_pid()));
        let threads = threads.into_iter().flatten().flatten();
        threads.filter_map(|thread| {
            let state = fields(&thread.path().join("stat"))?.chars().next()?;
            // Under emulated ids, a thread has this state in each call that is traced, and when it is stopped.
            let is_in_a_call = state == 't'
                && sys::ask_tracer(parse_pid(thread.file_name().to_str()?)?) == Some(true);
            Some(if is_in_a_call { 'R' } else { state })
        })
    }
}

/// What `/proc/loadavg` says of tasks.
#[derive(Clone, Copy, Default)]
pub struct Tasks {
    /// The processes and threads of the whole machine.
    pub on_host: u64,
    /// The last that was started in this pid namespace.
    pub newest: Option<Pid>,
}

impl Tasks {
    pub fn read() -> Self {
        let loadavg = fs::read_to_string("/proc/loadavg").unwrap_or_default();
        let mut fields = loadavg.split([' ', '/', '\n']).skip(4);
        let on_host = fields.next().and_then(|count| count.parse().ok()).unwrap_or(0);
        Self { on_host, newest: fields.next().and_then(parse_pid) }
    }
}

fn parse_pid(text: &str) -> Option<Pid> {
    Pid::from_raw(text.parse::<u32>().ok()?.try_into().ok()?)
}

/// The fields of a `stat` file, from the state on.
fn fields(path: &Path) -> Option<String> {
    // The process chooses its name, which may hold anything; the last `)` ends it.
    let stat = fs::read(path).ok()?;
    Some(String::from_utf8_lossy(stat.rsplit(|byte| *byte == b')').next()?).trim_start().into())
}
