//! The `gateway` role: the host's end of the ports that a sandbox has on its loopback.
//!
//! `gateway DIR PROXY_PORT HOST_PORTS RULE...` connects to the sandbox in `DIR` as any caller does, asks
//! for the connections that the workload makes, and ends with the sandbox. `PROXY_PORT` may be empty,
//! and `HOST_PORTS` is a list with commas. Nothing that the guest says is trusted.

mod http;
mod log;
mod proxy;

use std::io::{self, Read, Write};
use std::rc::Rc;
use std::sync::Arc;

use proxy::Proxy;
use tokio::net::UnixStream;
use tokio::sync::Semaphore;
use tokio::task::spawn_local;

use crate::error::{Context, Fault};
use crate::plan::egress::Rule;
use crate::plan::launch::{READY, SOCKET};
use crate::role::connections::dev_null;
use crate::role::{Args, block_on, finish, usage};
use crate::sys;
use crate::wire::{Client, Item, Message, Request, Stream, tunnel};

struct Gateway {
    proxy_port: Option<u16>,
    proxy: Proxy,
    host_ports: Vec<u16>,
}

/// Returns once a child of this process has taken over as the gateway.
pub fn run(mut args: Args) -> Result<(), Fault> {
    let dir = args.required()?;
    let proxy_port = args.parse::<String>()?.parse().ok();
    let host_ports: String = args.parse()?;
    let host_ports = host_ports.split(',').filter_map(|port| port.parse().ok()).collect();
    let rules = args.map(|rule| Rule::parse(rule.to_str()?)).collect::<Option<_>>();
    let rules = rules.ok_or_else(usage)?;
    rustix::process::chdir(&dir).context(|| format!("cannot enter {dir:?}"))?;
    let log = log::Log::open().context(|| "cannot open the audit log")?;
    let gateway = Rc::new(Gateway { proxy_port, proxy: Proxy { rules, log }, host_ports });

    let (mut ready_reader, mut ready_writer) = io::pipe().context(|| "cannot start")?;
    if sys::fork().context(|| "cannot start")?.is_some() {
        drop(ready_writer);
        return ready_reader
            .read_exact(&mut [0])
            .map_err(|_| Fault::lost("the gateway did not start"));
    }
    let _ = rustix::process::setsid();
    let _ = rustix::thread::set_name(c"sandboxer-gate");
    sys::resolve_without_modules();
    block_on(async {
        // The child connects, since a guest drops a connection when the process that made it ends.
        let (reader, writer) =
            UnixStream::connect(SOCKET).await.context(|| "cannot reach the guest")?.into_split();
        let guest = Client::connect(reader, writer).await?;
        release_stdio_and_cwd().context(|| "cannot start")?;
        ready_writer.write_all(&[READY]).context(|| "cannot start")?;
        tokio::select! {
            () = guest.closed() => {}
            _ = gateway.accept(&guest) => {}
        }
        // Dropping the runtime would wait for a lookup that may be under way.
        finish(Ok(()))
    })?
}

/// The caller reads this role's output to its end, which comes when the last writer has closed it.
fn release_stdio_and_cwd() -> io::Result<()> {
    let null = dev_null()?;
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
