//! The ports on the sandbox's loopback whose connections go to the gateway.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::future::poll_fn;
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::unix::fs::OpenOptionsExt;
use std::task::Poll;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, Semaphore};

use crate::error::{Context, Fault};
use crate::plan::gateway::RESOLV_CONF;
use crate::plan::launch::HOSTNAME;
use crate::wire::{Listen, Message, Stream, tunnel};

/// The proxy takes the first of these that is free.
const PROXY_PORTS: std::ops::Range<u16> = 3128..3328;

/// A port stays open for the life of the guest, since commands that run may know of it.
pub struct Ports {
    listeners: RefCell<Vec<(u16, TcpListener)>>,
    added: Notify,
    proxy_port: Cell<Option<u16>>,
    /// Bounds the connections. The gateway does too, but frees a place
    /// before the workload's socket is closed.
    room: Semaphore,
    /// The listener to try first, so that one busy port keeps no other waiting.
    turn: Cell<usize>,
}

impl Ports {
    pub fn new() -> Self {
        Self {
            listeners: RefCell::default(),
            added: Notify::new(),
            proxy_port: Cell::default(),
            room: Semaphore::new(tunnel::MAX_CONNECTIONS),
            turn: Cell::default(),
        }
    }

    /// Answers [`Request::Listen`](crate::wire::Request::Listen). Gives the variables that name the proxy.
    pub fn listen(&self, listen: &Listen) -> Result<Vec<(String, String)>, Fault> {
        if listen.has_interface {
            // The workload may have put anything there, and then has no name server.
            let _ = use_name_server();
        }
        for &port in &listen.host_ports {
            if self.listeners.borrow().iter().all(|(open, _)| *open != port) {
                self.open(port).context(|| format!("cannot listen on port {port} inside"))?;
            }
        }
        if !listen.has_proxy {
            return Ok(Vec::new());
        }
        let port = self
            .proxy_port
            .get()
            .or_else(|| PROXY_PORTS.into_iter().find(|it| self.open(*it).is_ok()));
        self.proxy_port.set(port);
        // A workload that has taken every port must not keep its network from being narrowed.
        if port.is_none() && listen.has_interface {
            return Ok(Vec::new());
        }
        let port =
            port.ok_or(io::ErrorKind::AddrInUse).context(|| "cannot open the proxy inside")?;

        let url = &*format!("http://127.0.0.1:{port}");
        let own = format!("localhost,127.0.0.1,::1,0.0.0.0,{HOSTNAME}");
        let bypass = &*[&[own], &listen.peers[..]].concat().join(",");
        let mut variables = vec![("NODE_USE_ENV_PROXY".into(), "1".into())];
        for (name, value) in [("http_proxy", url), ("https_proxy", url), ("no_proxy", bypass)] {
            // Programs differ in which case they read.
            variables.extend([name.into(), name.to_uppercase()].map(|name| (name, value.into())));
        }
        Ok(variables)
    }

    fn open(&self, port: u16) -> io::Result<()> {
        let bind = |address: IpAddr| {
            let listener = std::net::TcpListener::bind((address, port))?;
            listener.set_nonblocking(true)?;
            self.listeners.borrow_mut().push((port, TcpListener::from_std(listener)?));
            io::Result::Ok(())
        };
        bind(Ipv4Addr::LOCALHOST.into())?;
        // Not every sandbox has IPv6.
        let _ = bind(Ipv6Addr::LOCALHOST.into());
        self.added.notify_waiters();
        Ok(())
    }

    /// Joins the next connection to `stream`.
    pub async fn accept(&self, stream: &Stream) -> Result<(), Fault> {
        let _place = self.room.acquire().await;
        loop {
            let (port, accepted) = tokio::select! {
                next = self.next() => next,
                () = self.added.notified() => continue,
                why = stream.closed() => return Err(why),
            };
            if let Ok(socket) = accepted {
                stream.send(&Message::Accepted(port)).await?;
                return tunnel::join(stream, socket).await;
            }
            // Out of descriptors: it waits in the backlog until one is free.
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    async fn next(&self) -> (u16, io::Result<TcpStream>) {
        let next = poll_fn(|cx| {
            let listeners = self.listeners.borrow();
            let mut in_turn = listeners.iter().cycle().skip(self.turn.get()).take(listeners.len());
            let ready = in_turn.find_map(|(port, listener)| match listener.poll_accept(cx) {
                Poll::Ready(accepted) => Some((*port, accepted.map(|(socket, _)| socket))),
                Poll::Pending => None,
            });
            ready.map_or(Poll::Pending, Poll::Ready)
        });
        let next = next.await;
        self.turn.set((self.turn.get() + 1) % self.listeners.borrow().len());
        next
    }
}

/// An engine gives a container with no network the host's name servers, or none.
fn use_name_server() -> io::Result<()> {
    let mut options = File::options();
    // Opening a pipe would wait for a reader.
    options.write(true).create(true).truncate(true).custom_flags(libc::O_NONBLOCK);
    options.open("/etc/resolv.conf")?.write_all(RESOLV_CONF.as_bytes())
}
