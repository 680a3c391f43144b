//! Isolation by bubblewrap. Only options that its release 0.6 has are used, but for the size
//! of `/dev/shm`, which takes 0.7, and an ordinary user's overlay, which takes 0.11.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;

use rustix::fs::MemfdFlags;
use rustix::mount::MountFlags;
use rustix::pipe::PipeFlags;
use rustix::thread::{LinkNameSpaceType, UnshareFlags};

use super::{Guest, host_paths, ids, keep_on_exec};
use crate::error::{Context, Fault};
use crate::plan::launch::{Access, Content, GUEST_PATH, HOSTNAME, Layers, Layout, WORKLOAD_ID};
use crate::role::{in_child, namespaces};
use crate::sys;

/// Where root stages mounts for bubblewrap, on a tmpfs that only the launcher's namespace has.
const STAGE: &str = "/dev/shm";

pub fn start(
    program: &OsStr,
    layout: &Layout,
    shm_size: Option<u64>,
    guest: &Guest,
) -> Result<(), Fault> {
    let staged = match layout.host_id {
        Some(host_id) => stage_and_leave_root(layout, host_id)?,
        None => Vec::new(),
    };
    let mut staged = staged.into_iter();

    let mut bwrap = guest.command(program);
    let id = WORKLOAD_ID.to_string();
    bwrap.args(["--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts"]);
    bwrap.args(["--unshare-cgroup-try"]).args((!layout.share_network).then_some("--unshare-net"));
    bwrap.args(["--uid", &id, "--gid", &id, "--hostname", HOSTNAME, "--cap-drop", "ALL"]);
    bwrap.args(["--as-pid-1", "--new-session", "--chdir", "/", "--proc", "/proc", "--dev", "/dev"]);
    if layout.mounts.iter().all(|mount| mount.target != "/dev/shm") {
        if let Some(bytes) = shm_size {
            bwrap.args(["--size", &bytes.to_string()]);
        }
        bwrap.args(["--perms", "1777", "--tmpfs", "/dev/shm"]);
    }

    let mut texts = Vec::new();
    let mut text_file = |text: &str| {
        let file = in_memory(text).context(|| "cannot make a file in memory")?;
        let args = ["--perms".into(), "0644".into(), "--file".into(), keep_on_exec(&file)?];
        texts.push(file);
        Ok::<[std::ffi::OsString; 4], Fault>(args)
    };
    for mount in &layout.mounts {
        match &mount.content {
            Content::Host(source, access) => bwrap
                .arg(if *access == Access::Read { "--ro-bind" } else { "--bind" })
                .arg(staged.next().as_ref().unwrap_or(source)),
            Content::Layers(Layers { lower, upper, work, .. }) => match staged.next() {
                Some(mounted) => bwrap.arg("--bind").arg(mounted),
                None => bwrap.arg("--overlay-src").arg(lower).arg("--overlay").args([upper, work]),
            },
            // Bubblewrap can only mount what the host has.
            Content::Link(destination) | Content::Again(destination) => {
                bwrap.arg("--symlink").arg(destination)
            }
            Content::Text(text) => bwrap.args(text_file(text)?),
            Content::Folder(files) => {
                bwrap.arg("--tmpfs").arg(&mount.target);
                for (name, text) in files {
                    bwrap
                        .args(text_file(text)?)
                        .arg(std::path::Path::new(&mount.target).join(name));
                }
                bwrap.arg("--remount-ro")
            }
            Content::Mask => bwrap.arg("--tmpfs").arg(&mount.target).arg("--remount-ro"),
        }
        .arg(&mount.target);
    }
    let (info, info_writer) =
        rustix::pipe::pipe_with(PipeFlags::CLOEXEC).context(|| "cannot make a pipe")?;
    // Only if it will be read: bubblewrap would die of a closed pipe, and leave its child waiting.
    if !layout.share_network {
        bwrap.arg("--info-fd").arg(keep_on_exec(&info_writer)?);
    }
    bwrap.args(["--remount-ro", "/dev", "--remount-ro", "/", "--", GUEST_PATH]).args(&guest.args);
    in_child(|| Err(Fault::os(format_args!("cannot run {program:?}"), bwrap.exec())))?;
    drop(info_writer);
    // A bubblewrap that is set-user-id makes namespaces over which its caller has no power.
    if !layout.share_network && enter_network(info).is_ok() {
        super::allow_low_ports();
    }
    Ok(())
}

/// Enters the network that bubblewrap has made, which has no option for its settings.
fn enter_network(info: OwnedFd) -> io::Result<()> {
    #[derive(serde::Deserialize)]
    struct Info {
        #[serde(rename = "child-pid")]
        pid: u32,
    }
    // Up to the end of the value, since the pipe may stay open.
    let reader = io::BufReader::new(File::from(info));
    let Info { pid } =
        serde::Deserialize::deserialize(&mut serde_json::Deserializer::from_reader(reader))?;
    let network = namespaces::network_of(pid)?;
    namespaces::enter_owner(network.as_fd())?;
    Ok(rustix::thread::move_into_link_name_space(
        network.as_fd(),
        Some(LinkNameSpaceType::Network),
    )?)
}

/// Run by root, bubblewrap would leave the workload root on the host, whatever `--uid` says. So it
/// is run as `host_id`, who cannot enter root's folders; the sources are first mounted where it can.
fn stage_and_leave_root(layout: &Layout, host_id: u32) -> Result<Vec<OsString>, Fault> {
    if ids::can_mount() {
        rustix::thread::set_thread_groups(&[]).context(|| "cannot drop root's groups")?;
    } else {
        ids::enter_with_map(&format!("0 0 1\n{host_id} {host_id} 1"))?;
    }
    sys::unshare(UnshareFlags::NEWNS).context(|| "cannot create namespaces")?;
    host_paths::make_private()?;
    let trees = host_paths::open_all(layout)?;

    let action = || format!("cannot stage mounts in {STAGE}");
    rustix::mount::mount("tmpfs", STAGE, "tmpfs", MountFlags::NOSUID, c"mode=755")
        .context(action)?;
    let staged = trees.iter().enumerate().map(|(index, tree)| {
        let path = OsString::from(format!("{STAGE}/{index}"));
        tree.attach(&path).map(|()| path).context(action)
    });
    let staged = staged.collect::<Result<_, _>>()?;
    ids::assume(host_id)?;
    Ok(staged)
}

fn in_memory(text: &str) -> io::Result<OwnedFd> {
    let mut file = File::from(rustix::fs::memfd_create(c"text", MemfdFlags::CLOEXEC)?);
    file.write_all(text.as_bytes())?;
    file.rewind()?;
    Ok(file.into())
}
