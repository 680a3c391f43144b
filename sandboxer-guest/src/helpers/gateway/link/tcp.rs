//! TCP through the interface.
//!
//! The client's SYN stays unanswered until the real server has answered the gateway. Then the gateway repeats it
//! to a listener of its own, or refuses it as the server did. So a `connect` inside has its true result.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use etherparse::TcpHeader;

use socket2::Socket;
use tokio::net::TcpStream;
use tokio::task::spawn_local;
use tokio::time::sleep;

use super::Link;
use crate::helpers::gateway::egress::{Connection, Failure, Traffic};
use crate::helpers::gateway::protocols::packet::{Ends, Origin, Unreachable};
use crate::helpers::gateway::proxy::{self, Via};
use crate::helpers::gateway::sockets::any_address;
use crate::helpers::gateway::{name_servers, relay};
use crate::plan::egress::is_public;

/// A further SYN is dropped, so its client waits as for a busy server.
const MAX_CONNECTIONS: usize = 1024;

/// Beyond this many, the listeners that no handshake waits for are closed.
const MAX_IDLE_LISTENERS: usize = 64;
/// A client that is still there completes its handshake at once.
const LAST_PAUSE: Duration = Duration::from_secs(4);

#[derive(Default)]
pub struct Tcp {
    open: Cell<usize>,
    /// The connections whose SYN has been seen, and the socket of each once it has been accepted.
    opening: RefCell<HashMap<Ends, Option<Socket>>>,
    listeners: RefCell<HashMap<SocketAddr, Rc<Socket>>>,
}

/// A connection's place among [`MAX_CONNECTIONS`], and until its handshake, among those that are opening.
struct Place {
    link: Rc<Link>,
    opening: Cell<Option<Ends>>,
}

impl Place {
    fn end_opening(&self) {
        if let Some(ends) = self.opening.take() {
            self.link.tcp.opening.borrow_mut().remove(&ends);
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.end_opening();
        self.link.tcp.open.update(|count| count - 1);
    }
}

impl Link {
    pub(super) fn open_connection(self: &Rc<Self>, origin: Origin, syn: TcpHeader) {
        let mut opening = self.tcp.opening.borrow_mut();
        if self.tcp.open.get() == MAX_CONNECTIONS || opening.contains_key(&origin.ends) {
            return;
        }
        opening.insert(origin.ends, None);
        self.tcp.open.update(|count| count + 1);
        let place = Place { link: Rc::clone(self), opening: Some(origin.ends).into() };
        spawn_local(async move { place.link.serve(&place, &origin, &syn).await });
    }

    async fn serve(&self, place: &Place, origin: &Origin, syn: &TcpHeader) -> Option<()> {
        let server = origin.ends.server;
        let accept = async || {
            let client = self.accept(origin, syn).await;
            place.end_opening();
            client
        };
        let (asked, address) = self.destination(server);
        let policy = self.egress.policy();
        let is_allowed =
            || self.egress.flow(&asked, server.ip()).is_ok_and(|it| policy.check(&it).is_ok());
        if server.port() == name_servers::PORT && address.is_some() && !is_allowed() {
            return self.queries_by_tcp(accept().await?).await;
        }
        if server.port() == 80
            && policy.upstream_for(&asked.host).is_some()
            && address.map_or(policy.check_name(&asked).is_ok(), |it| is_public(it) && is_allowed())
        {
            proxy::serve(&self.egress, &accept().await?, Via::Interface(asked)).await;
            return Some(());
        }

        let why = match self.egress.connect(&asked, address, Traffic::Any).await {
            Ok(Connection { socket, permit, .. }) => {
                let client = accept().await?;
                return permit.during(relay::join(&client, &socket, &permit)).await;
            }
            Err(Failure::Refused(_)) => Unreachable::Port,
            Err(Failure::Io(error)) => super::unreachable(&error),
        };
        self.reply(match why {
            Unreachable::Port => origin.reset(syn),
            why => origin.unreachable(why),
        });
        None
    }

    /// Has the kernel complete the handshake.
    async fn accept(&self, origin: &Origin, syn: &TcpHeader) -> Option<TcpStream> {
        let listener = self.listener_for(origin.ends.server).ok()?;
        self.deliver(&origin.repeat(syn)?);
        // Unless the processor is very busy, the whole handshake has run within that call.
        let mut pause = Duration::from_millis(1);
        while pause < LAST_PAUSE {
            if let Some(socket) = self.take_accepted(&listener, origin.ends) {
                return TcpStream::from_std(socket.into()).ok();
            }
            sleep(pause).await;
            pause *= 2;
        }
        None
    }

    /// The socket between `ends`. Those that come before it are kept for their own handshakes.
    fn take_accepted(&self, listener: &Socket, ends: Ends) -> Option<Socket> {
        let mut opening = self.tcp.opening.borrow_mut();
        while opening.get(&ends)?.is_none() {
            let (socket, client) =
                listener.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK).ok()?;
            let server = socket.local_addr().ok()?;
            let accepted = Ends { client: client.as_socket()?, server: server.as_socket()? };
            opening.entry(accepted).and_modify(|place| *place = Some(socket));
        }
        opening.get_mut(&ends)?.take()
    }

    fn listener_for(&self, server: SocketAddr) -> io::Result<Rc<Socket>> {
        let address = SocketAddr::new(any_address(server).ip(), server.port());
        let mut listeners = self.tcp.listeners.borrow_mut();
        if let Some(listener) = listeners.get(&address) {
            return Ok(Rc::clone(listener));
        } else if listeners.len() >= MAX_IDLE_LISTENERS {
            listeners.retain(|_, listener| Rc::strong_count(listener) > 1);
        }
        let listener = Rc::new(self.listeners.open(address)?);
        listeners.insert(address, Rc::clone(&listener));
        Ok(listener)
    }
}
