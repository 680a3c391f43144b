//! A new program: what its file gives it, and what it is told of its ids.

use rustix::fs::{Mode, OFlags, StatVfsMountFlags};
use rustix::io::Result;
use rustix::thread::CapabilitySet;

use super::Tracer;
use super::call::Call;
use super::credentials::{Credentials, FileCapabilities, Program};
use super::nodes::Node;
use crate::sys::ptrace::Tracee;

/// The code segment of a 64-bit program.
const NATIVE_SEGMENT: u64 = 0x33;

impl Tracer {
    pub fn executed(&mut self, tracee: Tracee) -> Result<()> {
        // A thread that execs takes the id of its process's first, which is never reported as ended.
        let former = tracee.other()?;
        let mut task = self.tasks.get(former)?.child();
        task.is_guest = false;
        self.forget(former);
        self.forget(tracee);
        self.tasks.all.insert(tracee, task);

        let mut call = Call::new(self, tracee, [0; 6])?;
        let mut credentials = Credentials::clone(&call.credentials);
        let is_secure = credentials.execute(&program(&call)?);
        if is_secure || !credentials.is_plain_root() {
            tell_ids(&call, &credentials, is_secure)?;
        }
        call.task_mut()?.set_credentials(credentials);
        Ok(())
    }
}

/// For a script this is its interpreter, whose bits the kernel would honour too.
fn program(call: &Call) -> Result<Program> {
    let file = Node::new(call.tracer.tasks.open(call.tracee, "exe", OFlags::PATH)?)?;
    let sets_user = file.mode().contains(Mode::SUID);
    let sets_group = file.mode().contains(Mode::SGID | Mode::XGRP);
    let capabilities = capabilities(&file);
    if !sets_user && !sets_group && capabilities.is_none()
        || rustix::fs::fstatvfs(&file.fd)?.f_flag.contains(StatVfsMountFlags::NOSUID)
    {
        return Ok(Program::default());
    }
    let owner = call.owner_of(&file);
    Ok(Program {
        user: sets_user.then_some(owner.uid),
        group: sets_group.then_some(owner.gid),
        capabilities,
    })
}

/// `struct vfs_cap_data`: flags, and then the low halves of both sets. No capability of root's is in the high ones.
fn capabilities(file: &Node) -> Option<FileCapabilities> {
    let mut bytes = [0; 24];
    rustix::fs::getxattr(file.path(), "security.capability", &mut bytes).ok()?;
    let set = |index: usize| {
        CapabilitySet::from_bits_retain(u32::from_le_bytes(bytes.as_chunks().0[index]).into())
    };
    Some(FileCapabilities {
        are_effective: bytes[0] & 1 != 0,
        permitted: set(1),
        inheritable: set(2),
    })
}

/// Rewrites the auxiliary vector. It lies on the new stack, after the arguments and the environment.
fn tell_ids(call: &Call, credentials: &Credentials, is_secure: bool) -> Result<()> {
    let registers = call.tracee.registers()?;
    // Such a program is refused at its first call.
    if registers.cs != NATIVE_SEGMENT {
        return Ok(());
    }
    let count = call.read_longs(registers.rsp, 1)?[0];
    let mut address = registers.rsp + 8 * (count + 2);
    loop {
        // The vector itself is longer than this, so all of it can be read.
        let pointers = call.read_longs(address, 32)?;
        let end = pointers.iter().position(|pointer| *pointer == 0);
        address += 8 * end.map_or(pointers.len(), |index| index + 1) as u64;
        if end.is_some() {
            break;
        }
    }
    // The ids are among its first twenty entries.
    let mut vector = call.read_longs(address, 2 * 20)?;
    for [key, value] in
        vector.as_chunks_mut().0.iter_mut().take_while(|[key, _]| *key != libc::AT_NULL)
    {
        *value = match *key {
            libc::AT_UID => credentials.user.real.into(),
            libc::AT_EUID => credentials.user.effective.into(),
            libc::AT_GID => credentials.group.real.into(),
            libc::AT_EGID => credentials.group.effective.into(),
            libc::AT_SECURE => is_secure.into(),
            _ => *value,
        };
    }
    call.tracee
        .write(address, &vector.iter().flat_map(|word| word.to_ne_bytes()).collect::<Vec<_>>())
}
