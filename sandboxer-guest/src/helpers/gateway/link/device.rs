//! The sandbox's `eth0`, and the network namespace at its other end.
//!
//! In that namespace every address is local, and only packets with [`MARK`] have a route back. So the kernel
//! answers nothing by itself, and speaks TCP for the gateway's sockets as if it were any server. The namespace
//! has no other device, and ends with the gateway.

use std::fs;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::mpsc;
use std::time::Duration;

use ipnet::IpNet;
use rustix::thread::{CapabilitySet, CapabilitySets, LinkNameSpaceType, UnshareFlags};
use socket2::{Domain, Socket, Type};

use super::filters::{self, MARK};
use crate::error::{Context, Fault, FaultKind};
use crate::plan::gateway::{ADDRESS, NetworkNamespace};
use crate::role::namespaces;
use crate::role::netlink::{End, LOOPBACK, Netlink, Target};
use crate::sys;

/// The two indexes differ, since the kernel would otherwise take up to a second to notice the carrier.
pub const NEAR: End = End { name: "sandbox", index: 101 };
const FAR: End = End { name: "eth0", index: 100 };

const SANDBOX_V4: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 2);
/// With a unique local address, programs prefer IPv4 where a server has both.
const SANDBOX_V6: Ipv6Addr = Ipv6Addr::new(0xfd5a, 0x4db0, 0x8e12, 0, 0, 0, 0, 2);
const GATEWAY_V6: Ipv6Addr = Ipv6Addr::new(0xfd5a, 0x4db0, 0x8e12, 0, 0, 0, 0, 1);

const MARKED_TABLE: u8 = 100;

/// For each direction of a connection's inner socket. The kernel doubles it.
const BUFFER: usize = 192 << 10;
const BACKLOG: i32 = 1024;

pub struct Device {
    /// Reads the packets from the sandbox that the gateway must answer, and sends any.
    pub packets: Socket,
    pub listeners: Listeners,
}

/// The way to the thread that stays in the namespace, since only there can its sockets be made.
pub struct Listeners {
    wanted: mpsc::Sender<SocketAddr>,
    made: mpsc::Receiver<io::Result<Socket>>,
}

impl Listeners {
    /// A listener on every address, which takes only the SYNs that the gateway repeats.
    pub fn open(&self, address: SocketAddr) -> io::Result<Socket> {
        self.wanted.send(address).map_err(io::Error::other)?;
        self.made.recv().map_err(io::Error::other)?
    }
}

pub fn is_sandbox(address: IpAddr) -> bool {
    address == SANDBOX_V4 || address == SANDBOX_V6
}

/// Gives the sandbox its interface. This process must have one thread, which stays in the host's network.
pub fn attach(sandbox: NetworkNamespace) -> Result<Device, Fault> {
    let action = || "cannot enter the sandbox's network";
    let network = namespaces::network_of_guest(sandbox).context(action)?;
    let network = network.ok_or_else(|| Fault::lost("the guest has ended"))?;
    namespaces::enter_owner(network.as_fd()).context(action)?;

    let (wanted, requests) = mpsc::channel();
    let (reply, made) = mpsc::channel();
    let (report, built) = mpsc::channel();
    let thread = std::thread::Builder::new().stack_size(64 << 10).spawn(move || {
        let _ = report.send(build(network));
        for address in requests {
            let _ = reply.send(listen(address));
        }
    });
    thread.context(|| "cannot start a thread")?;
    let none = CapabilitySet::empty();
    let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
    rustix::thread::set_capabilities(None, sets).context(|| "cannot drop capabilities")?;
    let packets = built.recv().map_err(|_| Fault::lost("the link's thread has ended"))??;
    Ok(Device { packets, listeners: Listeners { wanted, made } })
}

fn build(network: OwnedFd) -> Result<Socket, Fault> {
    let enter = || {
        let kind = Some(LinkNameSpaceType::Network);
        rustix::thread::move_into_link_name_space(network.as_fd(), kind)?;
        // Docker turns IPv6 off in a container that has no network.
        let _ = turn_off("/proc/sys/net/ipv6/conf/all/disable_ipv6");
        let inside = Netlink::open()?;
        sys::unshare(UnshareFlags::NEWNET)?;
        io::Result::Ok((inside, Netlink::open()?))
    };
    let (inside, outside) = enter().context(|| "cannot create a network namespace")?;
    accept_any_source().context(|| "cannot turn off rp_filter")?;

    // That of a gateway which was killed may not be gone yet.
    let _ = inside.remove_link(FAR.index);
    outside.add_pair(&NEAR, &FAR, network.as_fd()).map_err(|error| match error.kind() {
        io::ErrorKind::Unsupported => Fault::new(FaultKind::Unsupported, "the kernel has no veth"),
        _ => Fault::os("cannot create a veth pair", error),
    })?;
    let configure = || {
        // IPv6 may be turned off.
        let _ = outside.keep_quiet(NEAR.index).and_then(|()| inside.keep_quiet(FAR.index));
        outside.bring_up(LOOPBACK)?;
        outside.bring_up(NEAR.index)?;
        inside.bring_up(FAR.index)?;
        add_routes(&inside, &outside, IpNet::new_assert(SANDBOX_V4.into(), 30), ADDRESS.into())?;
        let v6 = IpNet::new_assert(SANDBOX_V6.into(), 64);
        let _ = add_routes(&inside, &outside, v6, GATEWAY_V6.into());
        outside.settle(NEAR.index)?;
        packet_socket()
    };
    configure().context(|| "cannot set up the interface")
}

/// A new namespace inherits the host's `rp_filter`, which drops packets from where no unmarked route leads.
fn accept_any_source() -> io::Result<()> {
    let setting = |devices| format!("/proc/sys/net/ipv4/conf/{devices}/rp_filter");
    ["all", "default", "lo"].into_iter().try_for_each(|devices| turn_off(&setting(devices)))
}

/// Sets a setting of this thread's network to 0. It looks first, since a container makes them read-only.
fn turn_off(path: &str) -> io::Result<()> {
    if fs::read(path)? == b"0\n" { Ok(()) } else { fs::write(path, "0") }
}

fn add_routes(
    inside: &Netlink,
    outside: &Netlink,
    sandbox: IpNet,
    gateway: IpAddr,
) -> io::Result<()> {
    let main = libc::RT_TABLE_MAIN;
    let everywhere = IpNet::new_assert(gateway, 0);
    outside.add_route(main, everywhere, Target::Local(LOOPBACK))?;
    outside.add_route(main, sandbox.addr().into(), Target::Drop)?;
    outside.add_route(MARKED_TABLE, sandbox.addr().into(), Target::Device(NEAR.index))?;
    outside.add_rule(gateway, MARK, MARKED_TABLE)?;
    inside.add_address(FAR.index, sandbox)?;
    inside.add_route(main, everywhere, Target::Router(gateway, FAR.index))
}

fn packet_socket() -> io::Result<Socket> {
    let socket = Socket::new(Domain::PACKET, Type::DGRAM.nonblocking(), None)?;
    socket.attach_filter(&filters::ALL_BUT_ESTABLISHED_TCP)?;
    socket.set_mark(MARK)?;
    socket.set_recv_buffer_size(1 << 20)?;
    sys::receive_packets(socket.as_fd(), NEAR.index)?;
    Ok(socket)
}

/// Its connections inherit these options.
fn listen(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    // It answers from addresses that no device has.
    if address.is_ipv4() {
        socket.set_ip_transparent_v4(true)?;
    } else {
        socket.set_only_v6(true)?;
        socket.set_ip_transparent_v6(true)?;
    }
    socket.attach_filter(&filters::NO_UNMARKED_SYN)?;
    socket.set_mark(MARK)?;
    socket.set_reuse_address(true)?;
    socket.set_tcp_nodelay(true)?;
    socket.set_linger(Some(Duration::ZERO))?;
    socket.set_recv_buffer_size(BUFFER)?;
    socket.set_send_buffer_size(BUFFER)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket)
}
