//! The gateway: a process on the host that makes a sandbox's connections, and ends with the sandbox.
//!
//! A workload reaches it through an interface ([`link`]) or through ports of its loopback ([`ports`]). Both
//! lead to [`egress`], which holds each connection to the [`policy`]. Nothing from inside is trusted.

mod dial;
mod egress;
mod interfaces;
mod link;
mod log;
mod name_servers;
mod policy;
mod ports;
mod protocols;
mod proxy;
mod relay;
mod resolver;
mod sockets;

use std::cell::OnceCell;
use std::ffi::OsStr;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use egress::Egress;
use link::Link;
use policy::Policy;
use ports::Ports;
use rustix::process::{DumpableBehavior, Resource, Rlimit};
use tokio::io::AsyncReadExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::task::spawn_local;

use crate::error::{Context, Fault};
use crate::plan::gateway::{self, Call, Mode, Settings};
use crate::plan::launch::SOCKET;
use crate::role::{block_on, connections, finish};
use crate::sys;
use crate::wire::{Client, Listen};

struct Gateway {
    egress: Rc<Egress>,
    /// Set by the first settings, which come once the guest runs.
    ports: OnceCell<Rc<Ports>>,
    /// Set once an interface has been tried.
    link: OnceCell<Result<(), Fault>>,
}

pub fn run(dir: &OsStr) -> Result<(), Fault> {
    rustix::process::chdir(dir).context(|| format!("cannot enter {dir:?}"))?;
    let log = log::Log::open().context(|| "cannot open the audit log")?;
    let calls = connections::listen(gateway::SOCKET.as_ref())?;
    prepare_process().context(|| "cannot start")?;
    let egress = Rc::new(Egress::new(log));
    let gateway = Rc::new(Gateway { egress, ports: OnceCell::new(), link: OnceCell::new() });

    let serve = async {
        calls.set_nonblocking(true)?;
        let starter = rustix::io::fcntl_dupfd_cloexec(rustix::stdio::stdin(), 3)?;
        rustix::io::ioctl_fionbio(&starter, true)?;
        let mut starter = UnixStream::from_std(starter.into())?;
        spawn_local(Rc::clone(&gateway).answer_calls(UnixListener::from_std(calls)?));
        connections::take_stdio(false, Some(&[]))?;

        let _ = starter.read_u8().await;
        if let Some(ports) = gateway.ports.get() {
            ports.guest.closed().await;
        }
        io::Result::Ok(())
    };
    // Dropping the runtime would wait for a lookup that may be under way.
    block_on(async { finish(serve.await.context(|| "cannot start")) })?
}

fn prepare_process() -> io::Result<()> {
    rustix::thread::set_name(c"sandboxer-gate")?;
    // It may be given a password.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // `splice` has no flag against this signal.
    sys::ignore_broken_pipes();
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    Ok(rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}

impl Gateway {
    async fn answer_calls(self: Rc<Self>, calls: UnixListener) {
        loop {
            match calls.accept().await {
                Ok((caller, _)) => drop(spawn_local(Rc::clone(&self).answer(caller))),
                // Out of descriptors: the caller waits in the backlog until one is free.
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    }

    async fn answer(self: Rc<Self>, mut caller: UnixStream) -> Result<(), Fault> {
        match gateway::receive(&mut caller).await? {
            Call::Attach(network) => {
                // Nothing has been looked up yet, so the process still has the one thread that this takes.
                let link = self.link.get_or_init(|| Link::start(network, Rc::clone(&self.egress)));
                gateway::send(&mut caller, link).await
            }
            Call::Configure(settings) => {
                gateway::send(&mut caller, &self.configure(settings).await).await
            }
            Call::Refusals(time) => {
                let refusals = Ok::<_, Fault>(self.egress.log.refusals_within(time));
                gateway::send(&mut caller, &refusals).await
            }
        }
    }

    async fn configure(&self, mut settings: Settings) -> Result<(), Fault> {
        // A later caller may not have the variable that named the proxy.
        settings.upstream = self.egress.policy().upstream.clone().or(settings.upstream);
        let has_interface = self.link.get() == Some(&Ok(()));
        let has_proxy = match settings.mode {
            Mode::None => false,
            // Its refusals reach the client, with the fix.
            Mode::Allowlist => true,
            Mode::Internet => !has_interface,
        };
        let (host_ports, peers) = (settings.host_ports.clone(), settings.peers.clone());
        let listen = Listen { host_ports, has_proxy, has_interface, peers };
        let ports = self.ports().await?;
        self.egress.set_policy(Policy::new(settings)).await;
        ports.open(listen).await
    }

    /// Connects to the guest, the first time.
    async fn ports(&self) -> Result<&Rc<Ports>, Fault> {
        if let Some(ports) = self.ports.get() {
            return Ok(ports);
        }
        let guest = UnixStream::connect(SOCKET).await.context(|| "cannot reach the guest")?;
        let (reader, writer) = guest.into_split();
        let ports = Ports::new(Client::connect(reader, writer).await?, Rc::clone(&self.egress));
        let _ = rustix::process::chdir("/");
        Ok(self.ports.get_or_init(|| Rc::new(ports)))
    }
}
