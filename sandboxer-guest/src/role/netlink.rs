//! The few requests to the kernel's routing socket that make links and look up routes (see `rtnetlink(7)`).

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use ipnet::IpNet;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

/// The hardware address of both ends of a link. With ARP off, a device sends each frame to its own.
pub const HARDWARE: [u8; 6] = [2, 0, 0, 0, 0, 1];

/// The index of `lo`, in every network.
pub const LOOPBACK: u32 = 1;
/// The most that IP allows, so that a link costs as little as the loopback.
pub const MTU: u32 = 65520;

const HEADER: usize = 16;
/// How much is read of a reply, after its header.
const REPLY: usize = 12;
const MAX_SETTLE_MS: usize = 1000;
const CREATE: i32 = libc::NLM_F_CREATE | libc::NLM_F_EXCL;

// The C library lacks these.
const VETH_INFO_PEER: u16 = 1;
const IFLA_INET_CONF: u16 = 1;
const IPV4_DEVCONF_FORWARDING: u16 = 1;
const IFLA_INET6_ADDR_GEN_MODE: u16 = 8;
const IN6_ADDR_GEN_MODE_NONE: u8 = 1;
const FRA_FWMARK: u16 = 10;
const FR_ACT_TO_TBL: u8 = 1;

/// A routing socket, which stays with the network namespace that it was opened in.
pub struct Netlink(pub OwnedFd);

/// One end of a veth pair.
pub struct End<'a> {
    pub name: &'a str,
    pub index: u32,
}

/// What a route does with its packets.
pub enum Target {
    /// Delivers them here, by this device.
    Local(u32),
    Device(u32),
    Router(IpAddr, u32),
    Drop,
}

impl Netlink {
    pub fn open() -> io::Result<Self> {
        let (family, flags) = (AddressFamily::NETLINK, SocketFlags::CLOEXEC);
        Ok(Self(rustix::net::socket_with(family, SocketType::RAW, flags, None)?))
    }

    /// Makes a veth pair, with its `far` end in `namespace`.
    pub fn add_pair(&self, near: &End, far: &End, namespace: BorrowedFd) -> io::Result<()> {
        let describe = |end: &End| {
            [
                link_header(end.index, libc::IFF_NOARP, libc::IFF_NOARP | libc::IFF_MULTICAST),
                attribute(libc::IFLA_IFNAME, &[end.name.as_bytes(), b"\0"].concat()),
                attribute(libc::IFLA_ADDRESS, &HARDWARE),
                attribute(libc::IFLA_MTU, &MTU.to_ne_bytes()),
                // Otherwise there is a queue for each processor.
                attribute(libc::IFLA_NUM_TX_QUEUES, &1u32.to_ne_bytes()),
                attribute(libc::IFLA_NUM_RX_QUEUES, &1u32.to_ne_bytes()),
            ]
            .concat()
        };
        let peer = [
            describe(far),
            attribute(libc::IFLA_NET_NS_FD, &namespace.as_raw_fd().to_ne_bytes()),
            // A batch of datagrams would otherwise arrive as one.
            attribute(libc::IFLA_GSO_MAX_SEGS, &1u32.to_ne_bytes()),
        ];
        let info = [
            attribute(libc::IFLA_INFO_KIND, b"veth"),
            attribute(libc::IFLA_INFO_DATA, &attribute(VETH_INFO_PEER, &peer.concat())),
        ];
        let info = attribute(libc::IFLA_LINKINFO, &info.concat());
        self.request(libc::RTM_NEWLINK, CREATE, &[describe(near), info])
    }

    pub fn remove_link(&self, index: u32) -> io::Result<()> {
        self.request(libc::RTM_DELLINK, 0, &[link_header(index, 0, 0)])
    }

    /// Keeps a device from getting a link-local address, with which it would solicit routers for ever.
    pub fn keep_quiet(&self, index: u32) -> io::Result<()> {
        let mode = attribute(IFLA_INET6_ADDR_GEN_MODE, &[IN6_ADDR_GEN_MODE_NONE]);
        let settings = attribute(libc::IFLA_AF_SPEC, &attribute(libc::AF_INET6 as u16, &mode));
        self.request(libc::RTM_SETLINK, 0, &[link_header(index, 0, 0), settings])
    }

    /// Keeps what comes in by a device from going out by another. A new namespace inherits the host's setting.
    pub fn forward_nothing(&self, index: u32) -> io::Result<()> {
        let off = attribute(IPV4_DEVCONF_FORWARDING, &0u32.to_ne_bytes());
        let ipv4 = attribute(libc::AF_INET as u16, &attribute(IFLA_INET_CONF, &off));
        let settings = attribute(libc::IFLA_AF_SPEC, &ipv4);
        self.request(libc::RTM_SETLINK, 0, &[link_header(index, 0, 0), settings])
    }

    pub fn bring_up(&self, index: u32) -> io::Result<()> {
        self.request(libc::RTM_SETLINK, 0, &[link_header(index, libc::IFF_UP, libc::IFF_UP)])
    }

    /// A device sends nothing until the kernel has noticed its carrier. Since Linux 6.8, asking about it forces that.
    pub fn settle(&self, index: u32) -> io::Result<()> {
        for _ in 0..MAX_SETTLE_MS {
            let [.., f0, f1, f2, f3] =
                self.ask(libc::RTM_GETLINK, 0, &[link_header(index, 0, 0)])?;
            if i32::from_ne_bytes([f0, f1, f2, f3]) & libc::IFF_RUNNING != 0 {
                break;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    pub fn add_address(&self, index: u32, address: IpNet) -> io::Result<()> {
        let flags = libc::IFA_F_NODAD as u8;
        let header = [family(address.addr()), address.prefix_len(), flags, libc::RT_SCOPE_UNIVERSE];
        let local = attribute(libc::IFA_LOCAL, &octets(address.addr()));
        self.request(libc::RTM_NEWADDR, CREATE, &[header.into(), index.to_ne_bytes().into(), local])
    }

    pub fn add_route(&self, table: u8, to: IpNet, target: Target) -> io::Result<()> {
        let device = |index: u32| attribute(libc::RTA_OIF, &index.to_ne_bytes());
        let (kind, scope, way) = match target {
            Target::Local(index) => (libc::RTN_LOCAL, libc::RT_SCOPE_HOST, device(index)),
            Target::Device(index) => (libc::RTN_UNICAST, libc::RT_SCOPE_LINK, device(index)),
            Target::Router(router, index) => {
                let way = [attribute(libc::RTA_GATEWAY, &octets(router)), device(index)];
                (libc::RTN_UNICAST, libc::RT_SCOPE_UNIVERSE, way.concat())
            }
            Target::Drop => (libc::RTN_BLACKHOLE, libc::RT_SCOPE_UNIVERSE, Vec::new()),
        };
        let (family, bits) = (family(to.addr()), to.prefix_len());
        let header = [family, bits, 0, 0, table, libc::RTPROT_BOOT, scope, kind, 0, 0, 0, 0];
        let to = attribute(libc::RTA_DST, &octets(to.network()));
        self.request(libc::RTM_NEWROUTE, CREATE, &[header.into(), to, way])
    }

    /// Has packets with `mark` look in `table` first, in the family of `address`.
    pub fn add_rule(&self, address: IpAddr, mark: u32, table: u8) -> io::Result<()> {
        let header = [family(address), 0, 0, 0, table, 0, 0, FR_ACT_TO_TBL, 0, 0, 0, 0];
        let mark = attribute(FRA_FWMARK, &mark.to_ne_bytes());
        self.request(libc::RTM_NEWRULE, CREATE, &[header.into(), mark])
    }

    /// Whether a packet for `address` would be delivered to this machine.
    pub fn is_local(&self, address: IpAddr) -> bool {
        let bits = IpNet::from(address).prefix_len();
        let header = [family(address), bits, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
        let to = attribute(libc::RTA_DST, &octets(address));
        // The kernel answers with an error where no route leads.
        let route = self.ask(libc::RTM_GETROUTE, 0, &[header.into(), to]);
        matches!(route, Ok([.., libc::RTN_LOCAL, _, _, _, _]))
    }

    fn request(&self, kind: u16, flags: i32, parts: &[Vec<u8>]) -> io::Result<()> {
        self.ask(kind, flags, parts).map(drop)
    }

    /// Sends one message, and waits until the kernel has acknowledged it. Gives the start of its answer, if any.
    fn ask(&self, kind: u16, flags: i32, parts: &[Vec<u8>]) -> io::Result<[u8; REPLY]> {
        let body = parts.concat();
        let length = (HEADER + body.len()) as u32;
        let flags = (flags | libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16;
        let message =
            [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body];
        // With an address, the kernel asks only for the sender's privilege, and not also for that of whoever
        // opened the socket.
        let kernel = SocketAddrNetlink::new(0, 0);
        rustix::net::sendto(&self.0, &message.concat(), SendFlags::empty(), &kernel)?;
        let mut answer = [0; REPLY];
        loop {
            // The rest of each reply is cut off.
            let mut reply = [0; HEADER + REPLY];
            rustix::net::recv(&self.0, &mut reply, RecvFlags::empty())?;
            let [_, _, _, _, k0, k1, ..] = reply;
            let [e0, e1, e2, e3] = std::array::from_fn(|index| reply[HEADER + index]);
            if i32::from(u16::from_ne_bytes([k0, k1])) == libc::NLMSG_ERROR {
                return match i32::from_ne_bytes([e0, e1, e2, e3]) {
                    0 => Ok(answer),
                    error => Err(io::Error::from_raw_os_error(-error)),
                };
            }
            answer.copy_from_slice(&reply[HEADER..]);
        }
    }
}

/// An `ifinfomsg`. Only the flags in `changed` are set.
fn link_header(index: u32, flags: i32, changed: i32) -> Vec<u8> {
    [[0; 4], index.to_ne_bytes(), flags.to_ne_bytes(), changed.to_ne_bytes()].concat()
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = 4 + value.len() as u16;
    let mut bytes = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn family(address: IpAddr) -> u8 {
    (if address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 }) as u8
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}
