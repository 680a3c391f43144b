//! The gateway: a process on the host that makes a sandbox's connections, and ends with the sandbox.
//!
//! A workload reaches it through an interface ([`link`]) or through ports of its loopback ([`ports`]). Both
//! lead to [`egress`], which holds each connection to the [`policy`]. Nothing from inside is trusted.

mod dial;
mod egress;
mod interfaces;
mod link;
mod log;
mod policy;
mod ports;
mod protocols;
mod proxy;
mod relay;
mod resolver;

use std::cell::{Cell, OnceCell};
use std::rc::Rc;

use egress::Egress;
use link::Link;
use policy::Policy;
use ports::Ports;
use rustix::process::{DumpableBehavior, Resource, Rlimit};
use tokio::net::{UnixListener, UnixStream};

use crate::error::{Context, Fault};
use crate::plan::gateway::{self, Call, Mode, NetworkNamespace, Settings, Start};
use crate::plan::launch::SOCKET;
use crate::role::{block_on, connections, finish};
use crate::sys;
use crate::wire::{Client, Listen};

struct Gateway {
    egress: Rc<Egress>,
    ports: Rc<Ports>,
    /// The network that is to get an interface, until it has been given one.
    network: Cell<Option<NetworkNamespace>>,
    /// Set once that has been tried.
    link: OnceCell<Result<(), Fault>>,
}

pub fn run(start: &Start) -> Result<(), Fault> {
    let dir = &start.dir;
    rustix::process::chdir(dir).context(|| format!("cannot enter {dir:?}"))?;
    let log = log::Log::open().context(|| "cannot open the audit log")?;
    let calls = connections::listen(gateway::SOCKET.as_ref())?;
    let guest = std::os::unix::net::UnixStream::connect(SOCKET);
    let guest = guest.context(|| "cannot reach the guest")?;
    prepare_process().context(|| "cannot start")?;

    block_on(async {
        let adopt = || {
            guest.set_nonblocking(true)?;
            calls.set_nonblocking(true)?;
            std::io::Result::Ok((UnixStream::from_std(guest)?, UnixListener::from_std(calls)?))
        };
        let (guest, calls) = adopt().context(|| "cannot start")?;
        let (reader, writer) = guest.into_split();
        let egress = Rc::new(Egress::new(log));
        let ports = Rc::new(Ports::new(Client::connect(reader, writer).await?, Rc::clone(&egress)));

        connections::take_stdio(false, true).context(|| "cannot start")?;

        let (network, link) = (start.network.into(), OnceCell::new());
        let gateway = Gateway { egress, ports: Rc::clone(&ports), network, link };
        tokio::select! {
            () = ports.guest.closed() => {}
            () = gateway.answer_calls(calls) => {}
        }
        // Dropping the runtime would wait for a lookup that may be under way.
        finish(Ok(()))
    })?
}

fn prepare_process() -> std::io::Result<()> {
    rustix::process::chdir("/")?;
    rustix::thread::set_name(c"sandboxer-gate")?;
    // It may be given a password.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    sys::resolve_without_modules();
    // `splice` has no flag against this signal.
    sys::ignore_broken_pipes();
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    Ok(rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}

impl Gateway {
    async fn answer_calls(self, calls: UnixListener) {
        let this = Rc::new(self);
        loop {
            match calls.accept().await {
                Ok((caller, _)) => drop(tokio::task::spawn_local(Rc::clone(&this).answer(caller))),
                // Out of descriptors: the caller waits in the backlog until one is free.
                Err(_) => tokio::time::sleep(std::time::Duration::from_millis(50)).await,
            }
        }
    }

    async fn answer(self: Rc<Self>, mut caller: UnixStream) -> Result<(), Fault> {
        match gateway::receive(&mut caller).await? {
            Call::Configure(settings) => {
                gateway::send(&mut caller, &self.configure(settings).await).await
            }
            Call::Refusals(time) => {
                let refusals = Ok::<_, Fault>(self.egress.log.refusals_within(time));
                gateway::send(&mut caller, &refusals).await
            }
        }
    }

    async fn configure(&self, mut settings: Settings) -> Result<Option<String>, Fault> {
        // A later caller may not have the variable that named the proxy.
        settings.upstream = self.egress.policy().upstream.clone().or(settings.upstream);
        // Nothing has been looked up before this, so the process still has the one thread that it takes.
        if settings.mode != Mode::None
            && let Some(network) = self.network.take()
        {
            let _ = self.link.set(Link::start(network, Rc::clone(&self.egress)));
        }
        let has_interface = self.link.get() == Some(&Ok(()));
        let has_proxy = match settings.mode {
            Mode::None => false,
            // Its refusals reach the client, with the fix.
            Mode::Allowlist => true,
            Mode::Internet => !has_interface,
        };
        let host_ports = settings.host_ports.clone();
        self.egress.set_policy(Policy::new(settings)).await;
        self.ports.open(Listen { host_ports, has_proxy, has_interface }).await?;
        Ok(self.link.get().and_then(|link| Some(link.as_ref().err()?.message.clone())))
    }
}
