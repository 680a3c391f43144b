//! UDP through the interface. Each pair of ends gets a socket on the host, which hears only that server.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use tokio::io::Interest;
use tokio::net::UdpSocket;
use tokio::task::{AbortHandle, spawn_local};
use tokio::time::{Instant, sleep_until};

use super::Link;
use crate::helpers::gateway::name_servers;
use crate::helpers::gateway::policy::Flow;
use crate::helpers::gateway::protocols::packet::{Ends, Origin, Unreachable};
use crate::helpers::gateway::sockets::any_address;

/// Beyond this many, the one that has been silent the longest is closed.
const MAX_SOCKETS: usize = 256;
/// RFC 4787 asks a NAT for at least this.
const IDLE_LIMIT: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Udp(RefCell<HashMap<Ends, (Rc<Mapping>, AbortHandle)>>);

struct Mapping {
    socket: UdpSocket,
    used_at: Cell<Instant>,
}

impl Link {
    pub(super) fn send_datagram(self: &Rc<Self>, origin: Origin, payload: &[u8]) {
        let known = self.udp.0.borrow().get(&origin.ends).map(|(mapping, _)| Rc::clone(mapping));
        let Some(mapping) = known.or_else(|| self.map(&origin, payload)) else { return };
        mapping.used_at.set(Instant::now());
        // What does not fit in the socket is dropped, as by any router.
        if let Err(error) = rustix::io::write(&mapping.socket, payload).map_err(io::Error::from)
            && error.kind() == io::ErrorKind::ConnectionRefused
        {
            self.reply(origin.unreachable(Unreachable::Port));
        }
    }

    /// Judges the first datagram between two ends. `None` if that has been answered here.
    fn map(self: &Rc<Self>, origin: &Origin, payload: &[u8]) -> Option<Rc<Mapping>> {
        let server = origin.ends.server;
        let (asked, address) = self.destination(server);
        let flow = match address {
            Some(address) => self.egress.flow(&asked, address).ok()?,
            None => Flow::new(asked.clone(), None),
        };
        if let Err(refusal) = self.egress.policy().check_udp(&flow) {
            if server.port() == name_servers::PORT {
                self.query_by_udp(origin.clone(), payload);
            } else {
                self.egress.log.refused(&refusal);
                self.reply(origin.unreachable(Unreachable::Prohibited));
            }
            return None;
        }
        let unreachable =
            |error: &io::Error| self.reply(origin.unreachable(super::unreachable(error)));
        let socket = connect(server).inspect_err(unreachable).ok()?;
        self.egress.log.connected(&asked);

        let mapping = Rc::new(Mapping { socket, used_at: Instant::now().into() });
        let task = spawn_local(Rc::clone(self).listen(Rc::clone(&mapping), origin.clone(), flow));
        let mut mappings = self.udp.0.borrow_mut();
        if mappings.len() >= MAX_SOCKETS {
            let (oldest, _) = mappings.iter().min_by_key(|(_, (it, _))| it.used_at.get())?;
            let oldest = *oldest;
            mappings.remove(&oldest)?.1.abort();
        }
        mappings.insert(origin.ends, (Rc::clone(&mapping), task.abort_handle()));
        Some(mapping)
    }

    async fn listen(self: Rc<Self>, mapping: Rc<Mapping>, origin: Origin, flow: Flow) {
        let replies = async {
            loop {
                let receive = || {
                    let mut payload = Vec::with_capacity(u16::MAX.into());
                    rustix::io::read(
                        &mapping.socket,
                        rustix::buffer::spare_capacity(&mut payload),
                    )?;
                    Ok(payload)
                };
                match mapping.socket.async_io(Interest::READABLE | Interest::ERROR, receive).await {
                    Ok(payload) => self.reply(origin.datagram(&payload)),
                    Err(error) => self.reply(origin.unreachable(super::unreachable(&error))),
                }
                mapping.used_at.set(Instant::now());
            }
        };
        let idle = async {
            while mapping.used_at.get().elapsed() < IDLE_LIMIT {
                sleep_until(mapping.used_at.get() + IDLE_LIMIT).await;
            }
        };
        tokio::select! {
            biased;
            () = self.egress.until_refused(|policy| policy.check_udp(&flow)) => {}
            () = idle => {}
            () = replies => {}
        }
        self.udp.0.borrow_mut().remove(&origin.ends);
    }
}

fn connect(server: SocketAddr) -> io::Result<UdpSocket> {
    let server = SocketAddr::new(server.ip().to_canonical(), server.port());
    let socket = std::net::UdpSocket::bind(any_address(server))?;
    socket.connect(server)?;
    socket.set_nonblocking(true)?;
    UdpSocket::from_std(socket)
}
