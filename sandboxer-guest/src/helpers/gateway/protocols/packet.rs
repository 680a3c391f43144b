//! The IP packets that the gateway reads from the sandbox, and those that it sends in reply.

use std::net::{IpAddr, SocketAddr};

use etherparse::icmpv4::DestUnreachableHeader;
use etherparse::icmpv6::DestUnreachableCode;
use etherparse::{
    Icmpv4Type, Icmpv6Type, IpHeaders, NetSlice, PacketBuilder, PacketBuilderStep, SlicedPacket,
    TcpHeader, TransportSlice,
};

const HOP_LIMIT: u8 = 64;
/// An ICMP error quotes the start of the packet, by which the kernel finds its socket.
const QUOTED: usize = 128;

/// The two ends of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ends {
    pub client: SocketAddr,
    pub server: SocketAddr,
}

pub enum Packet<'a> {
    /// The first segment of a TCP connection.
    Syn(Origin, TcpHeader),
    Datagram(Origin, &'a [u8]),
    Ping(Origin),
}

/// What it takes to reply to a packet.
#[derive(Clone)]
pub struct Origin {
    pub ends: Ends,
    quote: Vec<u8>,
}

/// Why a packet was not delivered.
#[derive(Clone, Copy)]
pub enum Unreachable {
    Network,
    Host,
    Port,
    Prohibited,
}

impl<'a> Packet<'a> {
    /// `None` for a fragment, and for all else that the gateway does not answer.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let sliced = SlicedPacket::from_ip(bytes).ok()?;
        let (from, to): (IpAddr, IpAddr) = match sliced.net? {
            NetSlice::Ipv4(ip) => {
                (ip.header().source_addr().into(), ip.header().destination_addr().into())
            }
            NetSlice::Ipv6(ip) => {
                (ip.header().source_addr().into(), ip.header().destination_addr().into())
            }
            NetSlice::Arp(_) => return None,
        };
        let origin = |from_port, to_port| Origin {
            ends: Ends { client: (from, from_port).into(), server: (to, to_port).into() },
            quote: bytes[..bytes.len().min(QUOTED)].into(),
        };
        match sliced.transport.filter(|_| !to.is_multicast())? {
            TransportSlice::Tcp(tcp) if tcp.syn() && !tcp.ack() => {
                Some(Self::Syn(origin(tcp.source_port(), tcp.destination_port()), tcp.to_header()))
            }
            TransportSlice::Udp(udp) => {
                let origin = origin(udp.source_port(), udp.destination_port());
                Some(Self::Datagram(origin, udp.payload()))
            }
            TransportSlice::Icmpv4(icmp) => matches!(icmp.icmp_type(), Icmpv4Type::EchoRequest(_))
                .then(|| Self::Ping(origin(0, 0))),
            TransportSlice::Icmpv6(icmp) => matches!(icmp.icmp_type(), Icmpv6Type::EchoRequest(_))
                .then(|| Self::Ping(origin(0, 0))),
            _ => None,
        }
    }
}

impl Origin {
    /// The client's `syn` once more. Its own checksum was left for a device to finish.
    pub fn repeat(&self, syn: &TcpHeader) -> Option<Vec<u8>> {
        let Ends { client, server } = self.ends;
        let mut packet = Vec::new();
        ip(client, server)?.tcp_header(syn.clone()).write(&mut packet, &[]).ok()?;
        Some(packet)
    }

    /// What a closed port answers to `syn`.
    pub fn reset(&self, syn: &TcpHeader) -> Option<Vec<u8>> {
        let Ends { client, server } = self.ends;
        let segment = ip(server, client)?.tcp(server.port(), client.port(), 0, 0).rst();
        let mut packet = Vec::new();
        segment.ack(syn.sequence_number.wrapping_add(1)).write(&mut packet, &[]).ok()?;
        Some(packet)
    }

    /// A datagram from the server.
    pub fn datagram(&self, payload: &[u8]) -> Option<Vec<u8>> {
        let Ends { client, server } = self.ends;
        let mut packet = Vec::new();
        ip(server, client)?.udp(server.port(), client.port()).write(&mut packet, payload).ok()?;
        Some(packet)
    }

    /// An ICMP error.
    pub fn unreachable(&self, why: Unreachable) -> Option<Vec<u8>> {
        use {DestUnreachableCode as V6, DestUnreachableHeader as V4};
        let (v4, v6) = match why {
            Unreachable::Network => (V4::Network, V6::NoRoute),
            Unreachable::Host => (V4::Host, V6::Address),
            Unreachable::Port => (V4::Port, V6::Port),
            Unreachable::Prohibited => (V4::FilterProhibited, V6::Prohibited),
        };
        let Ends { client, server } = self.ends;
        let (ip, mut packet) = (ip(server, client)?, Vec::new());
        let written = match client {
            SocketAddr::V4(_) => {
                ip.icmpv4(Icmpv4Type::DestinationUnreachable(v4)).write(&mut packet, &self.quote)
            }
            SocketAddr::V6(_) => {
                ip.icmpv6(Icmpv6Type::DestinationUnreachable(v6)).write(&mut packet, &self.quote)
            }
        };
        written.ok().map(|()| packet)
    }
}

fn ip(from: SocketAddr, to: SocketAddr) -> Option<PacketBuilderStep<IpHeaders>> {
    match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            Some(PacketBuilder::ipv4(from.octets(), to.octets(), HOP_LIMIT))
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            Some(PacketBuilder::ipv6(from.octets(), to.octets(), HOP_LIMIT))
        }
        _ => None,
    }
}
