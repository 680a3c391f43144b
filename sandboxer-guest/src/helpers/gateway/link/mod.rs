//! The sandbox's interface, through which any program reaches the gateway.
//!
//! The kernel speaks TCP on both sides, so there is no TCP/IP stack here. The gateway reads only the packets
//! that need a decision: each SYN, and what is not TCP.

mod device;
mod dns;
mod filters;
mod names;
mod tcp;
mod udp;

use std::cell::RefCell;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::Arc;

use device::{Device, Listeners};
use names::Names;

use tokio::io::Interest;
use tokio::net::UdpSocket;
use tokio::sync::Semaphore;
use tokio::task::spawn_local;

use super::egress::Egress;
use super::policy::Refusal;
use super::protocols::packet::{Origin, Packet, Unreachable};
use crate::error::{Context, Fault};
use crate::plan::egress::{Destination, Host};
use crate::plan::gateway::NetworkNamespace;
use crate::role::netlink;
use crate::sys;

pub struct Link {
    egress: Rc<Egress>,
    /// A packet socket. Tokio only watches it, and has no type for one.
    packets: UdpSocket,
    listeners: Listeners,
    names: RefCell<Names>,
    queries: Arc<Semaphore>,
    tcp: tcp::Tcp,
    udp: udp::Udp,
}

impl Link {
    /// Gives `network` its interface, and serves that for as long as this process runs.
    pub fn start(network: NetworkNamespace, egress: Rc<Egress>) -> Result<(), Fault> {
        let Device { packets, listeners } = device::attach(network)?;
        let link = Self {
            egress,
            packets: UdpSocket::from_std(packets.into()).context(|| "cannot start")?,
            listeners,
            names: RefCell::default(),
            queries: Arc::new(Semaphore::new(dns::MAX_QUERIES)),
            tcp: tcp::Tcp::default(),
            udp: udp::Udp::default(),
        };
        spawn_local(Rc::new(link).receive());
        Ok(())
    }

    async fn receive(self: Rc<Self>) {
        let mut bytes = Vec::with_capacity(netlink::MTU as usize);
        loop {
            bytes.clear();
            let read =
                || Ok(rustix::io::read(&self.packets, rustix::buffer::spare_capacity(&mut bytes))?);
            let _ = self.packets.async_io(Interest::READABLE, read).await;
            // Root inside can forge the source, but no reply would find its way back.
            let is_own = |origin: &Origin| device::is_sandbox(origin.ends.client.ip());
            match Packet::parse(&bytes) {
                Some(Packet::Syn(origin, syn)) if is_own(&origin) => {
                    self.open_connection(origin, syn)
                }
                Some(Packet::Datagram(origin, payload)) if is_own(&origin) => {
                    self.send_datagram(origin, payload)
                }
                Some(Packet::Ping(origin)) if is_own(&origin) => self.refuse_ping(&origin),
                _ => {}
            }
            // A flood must leave time for the connections that are open.
            tokio::task::coop::consume_budget().await;
        }
    }

    fn refuse_ping(&self, origin: &Origin) {
        let destination = self.destination(origin.ends.server).0.host.to_string();
        let hint = format!("a ping to {destination} is not carried; only TCP and UDP are");
        self.egress.log.refused(&Refusal { destination, hint });
        self.reply(origin.unreachable(Unreachable::Prohibited));
    }

    /// What the workload means by `server`, and the address to connect to unless that was made up.
    fn destination(&self, server: SocketAddr) -> (Destination, Option<IpAddr>) {
        let names = self.names.borrow();
        let named =
            |name: &String| Destination { host: Host::Name(name.clone()), port: server.port() };
        match names.made_up.get(server.ip()) {
            Some(name) => (named(name), None),
            None => (names.real.get(server.ip()).map_or(server.into(), named), Some(server.ip())),
        }
    }

    /// Sends a packet to the sandbox. One that does not fit is lost, as on any link.
    fn reply(&self, packet: Option<Vec<u8>>) {
        if let Some(packet) = packet {
            let _ = sys::send_packet(
                self.packets.as_fd(),
                &packet,
                device::NEAR.index,
                netlink::HARDWARE,
            );
        }
    }

    /// Hands a packet to the kernel on the gateway's side of the link.
    fn deliver(&self, packet: &[u8]) {
        let _ = sys::send_packet(self.packets.as_fd(), packet, netlink::LOOPBACK, [0; 6]);
    }
}

/// How the network tells a client of the `error` that the gateway has met.
fn unreachable(error: &io::Error) -> Unreachable {
    match error.kind() {
        io::ErrorKind::ConnectionRefused => Unreachable::Port,
        io::ErrorKind::NetworkUnreachable | io::ErrorKind::AddrNotAvailable => Unreachable::Network,
        _ => Unreachable::Host,
    }
}
