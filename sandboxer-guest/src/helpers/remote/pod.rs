//! The two containers of a pod: a shim, out of the workload's sight, and the guest that dials it.
//!
//! A container's process cannot be replaced, so where `setup` has another network, both go through two
//! phases. Each takes one argument for each phase: `open`, or `closed` for a pod with only its loopback.
//!
//! A pod's files go with its container. So after the last phase both stay for a while, with no workload,
//! and each visitor gets a guest of its own.

use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, io};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, Signal, WaitOptions};
use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};

use crate::error::{Context, Fault};
use crate::helpers::shim;
use crate::init;
use crate::plan::launch::{SHIM_START_LIMIT, SOCKET, ShimPlan};
use crate::plan::remote::{POD_LINK, POD_SETUID, POD_SHIM};
use crate::role::endpoints::Endpoints;
use crate::role::{Args, block_on, connections, in_child, wait_for};
use crate::sys;
use crate::wire::{Client, Request};

const SELF: &str = "/proc/self/exe";

/// In [`POD_LINK`]: where a guest is answered, and where it says that the workload has ended.
const ANSWER: &str = "keeper.sock";
const ENDED: &str = "ended.sock";

/// How long the shim waits on [`ENDED`]. A guest that does not come has died with its files.
const ENDED_LIMIT: Timespec = Timespec { tv_sec: 60, tv_nsec: 0 };

/// How often a guest looks for a visitor.
const VISITOR_CHECK: Duration = Duration::from_millis(250);

fn socket(name: &str) -> String {
    format!("{POD_LINK}/{name}")
}

/// The role `pod-shim`: one shim for each phase, in turn.
pub fn shim(mut args: Args) -> Result<(), Fault> {
    let retention = Duration::from_secs(args.parse()?);
    // One socket for all phases, so that no caller finds nobody there.
    let mut listener = Endpoints::open_in(POD_SHIM.as_ref())?.listener;
    let attach = vec![SELF.into(), "pod-answer".into()];
    let plan = ShimPlan { attach, halt: Vec::new(), reconnects: false };
    let mut endpoints = || Endpoints { listener: listener.take(), ..Endpoints::default() };
    for _ in args {
        wait_for(in_child(|| shim::run(&plan, &[], endpoints()))?);
    }
    // From now on a relay finds that the sandbox has ended.
    drop(listener);
    let ended = connections::listen(socket(ENDED).as_ref())?;
    let told = rustix::event::poll(&mut [PollFd::new(&ended, PollFlags::IN)], Some(&ENDED_LIMIT));
    if told == Ok(1) {
        std::thread::sleep(retention);
    }
    Ok(())
}

/// Runs in the shim's container. The caller's own shim may have died without ending the workload.
pub fn visit() -> Result<(), Fault> {
    rustix::process::chdir(POD_SHIM).context(|| format!("cannot enter {POD_SHIM}"))?;
    // By a request: the socket is PID 1's, and so does not tell which process the shim is.
    block_on(async {
        let (reader, writer) = tokio::net::UnixStream::connect(SOCKET).await.ok()?.into_split();
        Some(Client::connect(reader, writer).await.ok()?.open(&Request::Stop).ok()?.closed().await)
    })?;
    answer()
}

/// Joins stdio to the first guest that dials, and to no other. No workload runs at that time.
pub fn answer() -> Result<(), Fault> {
    let listener = connections::listen(socket(ANSWER).as_ref())?;
    let (guest, _) = listener.accept().context(|| "cannot accept the guest")?;
    fs::remove_file(socket(ANSWER)).context(|| "cannot remove the guest's socket")?;
    drop(listener);
    super::join_stdio(guest)
}

/// Says where a process of this container starts, which is the image's `WORKDIR`. No cluster tells that.
pub fn print_workdir() -> Result<(), Fault> {
    let folder = std::env::current_dir().context(|| "cannot find the image's WORKDIR")?;
    println!("{}", folder.display());
    Ok(())
}

/// The role `pod-guest`: serves the first phase, and then runs itself again on the others.
pub fn guest(mut args: Args) -> Result<(), Fault> {
    let retention = Duration::from_secs(args.parse()?);
    let Some(phase) = args.next() else { return keep_files(retention) };
    // The pod's `allowPrivilegeEscalation` sets this. A filter of the guest's own would set it again.
    let allows_setuid =
        rustix::thread::no_new_privs() == Ok(false) && std::env::var_os(POD_SETUID).is_some();
    if phase == "closed" {
        take_interfaces_down()?;
    }
    // This process keeps both, to close the network later. The bounding set keeps them from others.
    for capability in [CapabilitySet::NET_ADMIN, CapabilitySet::SETPCAP] {
        let _ = remove_capability_from_bounding_set(capability);
    }
    let shim = dial(ANSWER, SHIM_START_LIMIT, Duration::from_millis(10));
    let shim = shim.context(|| "cannot reach the shim")?;
    let neighbour = sys::peer_ids(&shim);
    move_to_stdio(shim)?;
    init::run(init::Options {
        stdio: true,
        confine: !allows_setuid,
        system: true,
        neighbour,
        exec_next: Some(next_phase),
        ..Default::default()
    })
}

/// Serves visitors, one after another, until `retention` is over.
fn keep_files(retention: Duration) -> Result<(), Fault> {
    let started = Instant::now();
    dial(ENDED, SHIM_START_LIMIT, VISITOR_CHECK).context(|| "cannot reach the shim")?;
    while let Some(left) = retention.checked_sub(started.elapsed()) {
        let Ok(visitor) = dial(ANSWER, left, VISITOR_CHECK) else { break };
        // The child inherits the seccomp filter of the last phase.
        let guest = in_child(|| {
            move_to_stdio(visitor)?;
            init::run(init::Options { stdio: true, ..Default::default() })
        })?;
        wait_for(guest);
    }
    Ok(())
}

fn move_to_stdio(connection: UnixStream) -> Result<(), Fault> {
    rustix::stdio::dup2_stdin(&connection)
        .and_then(|()| rustix::stdio::dup2_stdout(&connection))
        .context(|| "cannot start")
}

fn dial(name: &str, limit: Duration, pause: Duration) -> io::Result<UnixStream> {
    let started = Instant::now();
    loop {
        match UnixStream::connect(socket(name)) {
            Err(_) if started.elapsed() < limit => std::thread::sleep(pause),
            dialled => return dialled,
        }
    }
}

/// Kills the workload, and runs `pod-guest` on the phases that are left. Returns only if it fails.
fn next_phase() -> Fault {
    // The group of PID 1 stands for every process.
    while rustix::process::kill_process_group(Pid::INIT, Signal::KILL).is_ok() {
        let _ = rustix::process::wait(WaitOptions::NOHANG);
    }
    let mut args = std::env::args_os().skip(2);
    let retention = args.next();
    let phases: Vec<_> = args.skip(1).collect();
    if phases.first().is_some_and(|phase| phase == "closed")
        && let Err(fault) = take_interfaces_down()
    {
        return fault;
    }
    let error = Command::new(SELF).arg("pod-guest").args(retention).args(phases).exec();
    Fault::os("cannot start again", error)
}

/// The cluster's own connections go through the node, and need no interface of the pod.
fn take_interfaces_down() -> Result<(), Fault> {
    let live = sys::live_interfaces().context(|| "cannot list the pod's interfaces")?;
    live.iter().try_for_each(|name| {
        sys::set_interface(name, false).context(|| format!("cannot take down {name}"))
    })
}
