//! The sandbox's `/proc`: whose its files are, who may look into a process, and the ids in a `status`.

use rustix::io::{Errno, Result};

use super::call::{Call, require};
use super::credentials::{Credentials, Ids};
use super::inject::{Script, Step, map, succeeded};
use super::nodes::Node;
use super::tasks::Task;
use crate::owner::Owner;
use crate::sys::ptrace::Tracee;

/// A file in the folder of a process or a thread.
struct Subject<'a> {
    tracee: Tracee,
    task: &'a Task,
    /// Its path below that folder.
    name: String,
}

impl Call<'_> {
    fn path_in_proc(&self, node: &Node) -> Option<String> {
        if node.stat.st_dev != self.tracer.files.proc_device {
            return None;
        }
        let path = std::fs::read_link(node.path()).ok()?;
        Some(path.to_str()?.strip_prefix("/proc/")?.into())
    }

    /// Whether it is in `/proc`, and outside the folders of processes.
    pub fn is_of_the_system(&self, node: &Node) -> bool {
        self.path_in_proc(node).is_some_and(|it| it.starts_with(char::is_alphabetic))
    }

    fn subject(&self, node: &Node) -> Option<Subject<'_>> {
        let path = self.path_in_proc(node)?;
        let names: Vec<_> = path.split('/').collect();
        let ([_, "task", number, rest @ ..] | [number, rest @ ..]) = &names[..] else {
            return None;
        };
        let (tracee, task) = self.tracer.tasks.find(number.parse().ok()?)?;
        Some(Subject { tracee, task, name: rest.join("/") })
    }

    fn is_own(&self, subject: &Subject) -> bool {
        let process = |tracee| self.tracer.tasks.numbers(tracee).map(|it| it.process);
        subject.tracee == self.tracee
            || process(subject.tracee).is_ok_and(|it| Ok(it) == process(self.tracee))
    }

    pub fn owner_in_proc(&self, node: &Node) -> Owner {
        // The folders that anyone may enter always tell the user.
        let is_open_folder = node.kind().is_dir() && node.stat.st_mode & 0o777 == 0o555;
        let subject =
            self.subject(node).filter(|it| is_open_folder || it.task.credentials.is_dumpable);
        subject.map_or(Owner::ROOT, |it| it.task.credentials.effective_owner())
    }

    /// A process may always list those, whoever owns the folder.
    pub fn is_own_descriptors(&self, folder: &Node) -> bool {
        self.subject(folder).is_some_and(|it| it.name == "fd" && self.is_own(&it))
    }

    /// For a link to what a process has open. The tracer itself could follow the guest's, so it must refuse them here.
    pub fn must_inspect(&self, link: &Node) -> Result<()> {
        let subject = self.subject(link).ok_or(Errno::ACCESS)?;
        let may = !subject.task.is_guest && self.credentials.may_inspect(&subject.task.credentials);
        require(may || self.is_own(&subject) || self.task().is_guest, Errno::ACCESS)
    }

    pub fn is_of_a_process(&self, node: &Node) -> bool {
        self.subject(node).is_some()
    }

    /// Whether it is the `status` of a process, or the folder that holds that.
    pub fn leads_to_status(&self, node: &Node) -> bool {
        self.subject(node).is_some_and(|it| matches!(&it.name[..], "" | "status"))
    }

    /// If `node` is the `status` of a process: the text that it should have.
    pub fn true_status(&self, node: &Node) -> Option<String> {
        // The guest reads no ids there.
        let can_inject = !self.task().has_own_filter && !self.task().is_guest;
        let subject = self.subject(node).filter(|it| it.name == "status" && can_inject)?;
        let text = std::fs::read(node.path()).ok()?;
        Some(
            String::from_utf8_lossy(&text)
                .lines()
                .map(|line| true_line(line, &subject.task.credentials) + "\n")
                .collect(),
        )
    }
}

fn true_line(line: &str, credentials: &Credentials) -> String {
    let ids =
        |Ids { real, effective, saved, files }| format!("{real}\t{effective}\t{saved}\t{files}");
    let hex = |set: rustix::thread::CapabilitySet| format!("{:016x}", set.bits());
    let key = line.split(':').next().unwrap_or_default();
    let value = match key {
        "Uid" => ids(credentials.user),
        "Gid" => ids(credentials.group),
        "Groups" => {
            credentials.groups.iter().map(u32::to_string).collect::<Vec<_>>().join(" ") + " "
        }
        "CapInh" => hex(credentials.inheritable),
        "CapPrm" => hex(credentials.permitted),
        "CapEff" => hex(credentials.effective),
        "CapBnd" => hex(credentials.bounding),
        "CapAmb" => hex(credentials.ambient),
        "NoNewPrivs" => u8::from(credentials.no_new_privs).to_string(),
        _ => return line.into(),
    };
    format!("{key}:\t{value}")
}

/// Puts a file in memory that has `text` in the place of a descriptor.
pub fn replace(fd: i32, text: String) -> Script {
    let fd = fd as u64;
    let step = |number, [first, second, third]: [u64; 3]| {
        Ok(Step::Call(number, [first, second, third, 0, 0, 0]))
    };
    let size = text.len() as u64;
    // The tracee writes it. Another of its threads could put a pipe at that number, on which the tracer would block.
    Box::new(move |call, results| match *results {
        // The byte after the text is the file's name, which is empty.
        [] => Ok(map(text.len() + 1)),
        [memory] => {
            call.tracee.write(succeeded(memory)?, text.as_bytes())?;
            step(libc::SYS_memfd_create, [memory as u64 + size, 0, 0])
        }
        [_, i64::MIN..0] => Ok(Step::Fail(Errno::MFILE)),
        [memory, new] => step(libc::SYS_pwrite64, [new as u64, memory as u64, size]),
        [memory, _, _] => step(libc::SYS_munmap, [memory as u64, size + 1, 0]),
        [_, _, _, _] => step(libc::SYS_fcntl, [fd, libc::F_GETFD as u64, 0]),
        [_, new, _, _, flags] => {
            let flags = if flags & i64::from(libc::FD_CLOEXEC) != 0 { libc::O_CLOEXEC } else { 0 };
            step(libc::SYS_dup3, [new as u64, fd, flags as u64])
        }
        [_, new, _, _, _, _] => step(libc::SYS_close, [new as u64, 0, 0]),
        _ => Ok(Step::Resume),
    })
}
