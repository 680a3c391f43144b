//! The `gateway` role: the host's end of the ports that a sandbox has on its loopback.
//!
//! `gateway DIR PROXY_PORT HOST_PORTS RULE...` connects to the sandbox in `DIR` as any caller does, asks
//! for the connections that the workload makes, and ends with the sandbox. `PROXY_PORT` may be empty,
//! and `HOST_PORTS` is a list with commas. Nothing that the guest says is trusted.

mod http;
mod log;
mod proxy;

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::rc::Rc;
use std::sync::Arc;

use proxy::Proxy;
use tokio::net::UnixStream;
use tokio::sync::Semaphore;
use tokio::task::{LocalSet, spawn_local};

use super::usage;
use crate::error::{Context, Fault};
use crate::plan::egress::Rule;
use crate::plan::launch::{READY, SOCKET};
use crate::sys::{self, Forked};
use crate::wire::{Client, Item, Message, Request, Stream, tunnel};

struct Gateway {
    proxy_port: Option<u16>,
    proxy: Proxy,
    host_ports: Vec<u16>,
}

/// It exits once a child of its own has taken over.
pub fn run(mut args: impl Iterator<Item = OsString>) -> Result<(), Fault> {
    let dir = args.next().ok_or_else(usage)?;
    let mut args = args.map(|arg| arg.to_string_lossy().into_owned());
    let mut ports = || {
        Ok(args
            .next()
            .ok_or_else(usage)?
            .split(',')
            .filter_map(|port| port.parse().ok())
            .collect::<Vec<u16>>())
    };
    let (proxy_port, host_ports) = (ports()?.pop(), ports()?);
    let rules =
        args.map(|rule| Rule::parse(&rule).ok_or_else(usage)).collect::<Result<_, Fault>>()?;
    rustix::process::chdir(&dir).context(|| format!("cannot enter {dir:?}"))?;
    let log = log::Log::open().context(|| "cannot open the audit log")?;
    let gateway = Rc::new(Gateway { proxy_port, proxy: Proxy { rules, log }, host_ports });

    let (mut heard, mut tell) = io::pipe().context(|| "cannot start")?;
    if let Forked::Parent(_) = sys::fork().context(|| "cannot start")? {
        drop(tell);
        return heard.read_exact(&mut [0]).map_err(|_| Fault::lost("the gateway did not start"));
    }
    let _ = (rustix::process::setsid(), rustix::thread::set_name(c"sandboxer-gate"));
    sys::resolve_without_modules();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    LocalSet::new().block_on(&runtime.context(|| "cannot start")?, async {
        // The child connects, since a guest drops a connection when the process that made it ends.
        let (reader, writer) =
            UnixStream::connect(SOCKET).await.context(|| "cannot reach the guest")?.into_split();
        let guest = Client::connect(reader, writer).await?;
        let_go().and_then(|()| tell.write_all(&[READY])).context(|| "cannot start")?;
        tokio::select! {
            () = guest.closed() => {}
            _ = gateway.accept(&guest) => {}
        }
        // Without waiting for a lookup that may be under way.
        super::finish(Ok(()))
    })
}

fn let_go() -> io::Result<()> {
    let null = std::fs::File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdout(&null)?;
    rustix::stdio::dup2_stderr(&null)?;
    Ok(rustix::process::chdir("/")?)
}

impl Gateway {
    async fn accept(self: Rc<Self>, guest: &Client) -> Result<(), Fault> {
        let room = Arc::new(Semaphore::new(tunnel::MAX_CONNECTIONS));
        while let Ok(place) = Arc::clone(&room).acquire_owned().await {
            let stream = guest.open(&Request::Accept)?;
            let Ok(Item::Message(Message::Accepted(port))) = stream.recv().await else {
                // The way to another machine may be down for a while.
                tokio::time::sleep(std::time::Duration::from_secs(1)).await;
                continue;
            };
            let this = Rc::clone(&self);
            spawn_local(async move { (this.serve(port, &stream).await, place) });
        }
        Ok(())
    }

    async fn serve(&self, port: u16, stream: &Stream) -> Result<(), Fault> {
        if self.proxy_port == Some(port) {
            self.proxy.serve(stream).await
        } else if self.host_ports.contains(&port) {
            tunnel::join(stream, tunnel::to_loopback(port).await?).await
        } else {
            Err(Stream::out_of_turn())
        }
    }
}
