//! The inner user namespace, and the network that belongs to it.

use std::fmt::Write as _;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::process::{DumpableBehavior, Pid, Resource, Rlimit, Signal};
use rustix::thread::{LinkNameSpaceType, UnshareFlags};

use super::OUTER_ROOT;
use crate::error::{Context, Fault};
use crate::plan::ids::{IdMap, IdRange};
use crate::role::{in_child, wait_for};
use crate::sys;

/// A child that makes the namespaces, which can only be done by entering them.
pub struct Making {
    child: Pid,
    socket: UnixStream,
    has_network: bool,
}

/// The user namespace, with no ids yet.
pub struct Inner {
    namespace: File,
    uid_map: File,
    gid_map: File,
}

impl Inner {
    /// Starts making the namespaces. A network takes longer than all the mounts, so it is made beside them.
    pub fn begin(share_network: bool, max_processes: Option<u32>) -> Result<Making, Fault> {
        let (socket, far) = UnixStream::pair().context(|| "cannot make a socket")?;
        let launcher = rustix::process::getpid();
        let child = in_child(|| {
            make(share_network, max_processes).context(|| "cannot create a user namespace")?;
            // It has a copy of the launcher's end, and so would not see that close if the launcher died.
            let _ = rustix::process::set_parent_process_death_signal(Some(Signal::KILL));
            if rustix::process::getppid() == Some(launcher) {
                let _ = (&far).write_all(&[0]).and_then(|()| (&far).read(&mut [0]));
            }
            Ok(())
        })?;
        Ok(Making { child, socket, has_network: !share_network })
    }

    /// Gives it the ids of the outer namespace, counted from this user and this group.
    pub fn map(mut self, ids: &IdMap, (uid, gid): (u32, u32)) -> Result<OwnedFd, Fault> {
        self.uid_map
            .write_all(map_text(&ids.users, uid).as_bytes())
            .and_then(|()| self.gid_map.write_all(map_text(&ids.groups, gid).as_bytes()))
            .context(|| "cannot map ids in the user namespace")?;
        Ok(self.namespace.into())
    }
}

impl Making {
    /// Waits for the namespaces, and moves this process into the network.
    pub fn finish(mut self) -> Result<Inner, Fault> {
        let inner = self.open().context(|| "cannot create namespaces");
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
        wait_for(self.child);
        inner
    }

    fn open(&mut self) -> io::Result<Inner> {
        self.socket.read_exact(&mut [0])?;
        let path = |name| format!("/proc/{}/{name}", self.child.as_raw_pid());
        if self.has_network {
            let network = File::open(path("ns/net"))?;
            let kind = Some(LinkNameSpaceType::Network);
            rustix::thread::move_into_link_name_space(network.as_fd(), kind)?;
        }
        Ok(Inner {
            namespace: File::open(path("ns/user"))?,
            uid_map: File::options().write(true).open(path("uid_map"))?,
            gid_map: File::options().write(true).open(path("gid_map"))?,
        })
    }
}

fn make(share_network: bool, max_processes: Option<u32>) -> io::Result<()> {
    // The kernel counts processes by user, and root can make users. But it also holds a whole user
    // namespace to the limit that its creator had.
    if let Some(count) = max_processes {
        let Rlimit { current, maximum } = rustix::process::getrlimit(Resource::Nproc);
        let for_all_users = (2 * u64::from(count)).min(current.unwrap_or(u64::MAX));
        let limit = Rlimit { current: Some(for_all_users), maximum };
        rustix::process::setrlimit(Resource::Nproc, limit)?;
    }
    let mut namespaces = UnshareFlags::NEWUSER;
    namespaces.set(UnshareFlags::NEWNET, !share_network);
    sys::unshare(namespaces)?;
    // A change of user has given this process's files in `/proc` to the host's root.
    Ok(rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable)?)
}

/// One line for each range: the kernel takes no line that spans two of the outer map.
fn map_text(ranges: &[IdRange], first: u32) -> String {
    let mut text = String::new();
    let mut offset = 0;
    for IdRange { count, .. } in ranges {
        let _ = writeln!(text, "{} {} {count}", first + offset, OUTER_ROOT + offset);
        offset += count;
    }
    text
}
