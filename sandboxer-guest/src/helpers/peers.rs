//! The role `peers`: see [`crate::plan::peers`].
//!
//! Any two services that share a network get a veth pair of their own, with routes to each other's addresses
//! and no others. So there is no bridge for a process to keep, and a link goes when either of its ends does.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use rustix::thread::LinkNameSpaceType;

use crate::error::{Context, Fault};
use crate::plan::peers::{Links, Peer};
use crate::role::netlink::{End, LOOPBACK, Netlink, Target};
use crate::role::{in_child, namespaces, usage, wait_for};

/// Above the index of the gateway's device.
const FIRST_INDEX: u32 = 200;

pub fn run() -> Result<(), Fault> {
    let links: Links = serde_json::from_reader(io::stdin().lock()).map_err(|_| usage())?;
    let action = || "cannot enter the service's network";
    let network = namespaces::network_of_guest(links.network).context(action)?;
    let network = network.ok_or_else(|| Fault::lost("the guest has ended"))?;
    let own = netlink_in(network.as_fd())?;
    // So that its own name leads to it while no peer runs.
    for address in &links.addresses {
        own.add_address(LOOPBACK, alone(*address)).context(|| "cannot give it its address")?;
    }
    for (peer, guest) in &links.peers {
        let Ok(Some(network)) = namespaces::network_of_guest(*guest) else { continue };
        link(&own, links.number, peer, network.as_fd())?;
    }
    Ok(())
}

fn link(own: &Netlink, number: u32, peer: &Peer, network: BorrowedFd) -> Result<(), Fault> {
    let theirs = netlink_in(network)?;
    // Each end is named after the service that it leads to. `eth0` is the gateway's.
    let names = [peer.number, number].map(|number| format!("eth{}", number + 1));
    let near = End { name: &names[0], index: FIRST_INDEX + peer.number };
    let far = End { name: &names[1], index: FIRST_INDEX + number };
    // The network of the service's last guest may not be gone yet.
    let _ = theirs.remove_link(far.index);
    own.add_pair(&near, &far, network).context(|| "cannot create a veth pair")?;

    let ends = [(own, near.index), (&theirs, far.index)];
    let configure = || {
        for (netlink, index) in ends {
            // IPv6 may be turned off.
            let _ = netlink.keep_quiet(index);
            netlink.forward_nothing(index)?;
            netlink.bring_up(index)?;
        }
        for (side, (netlink, index)) in ends.into_iter().enumerate() {
            for pair in &peer.addresses {
                netlink.add_address(index, alone(pair[side]))?;
                let other = alone(pair[1 - side]);
                netlink.add_route(libc::RT_TABLE_MAIN, other, Target::Device(index))?;
            }
            netlink.settle(index)?;
        }
        io::Result::Ok(())
    };
    configure().context(|| "cannot set up a link between two services")
}

fn alone(address: Ipv4Addr) -> ipnet::IpNet {
    IpAddr::from(address).into()
}

/// A link takes privilege in two user namespaces at once, which their owner has only from outside both. But a
/// socket can only be opened from inside its network, so a child does that and hands it over.
fn netlink_in(network: BorrowedFd) -> Result<Netlink, Fault> {
    let action = || "cannot enter a service's network";
    let (near, far) = UnixStream::pair().context(action)?;
    let child = in_child(|| open_and_send(network, &far).context(action))?;
    drop(far);

    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut byte = [0];
    let buffers = &mut [IoSliceMut::new(&mut byte)];
    rustix::net::recvmsg(&near, buffers, &mut control, RecvFlags::empty()).context(action)?;
    wait_for(child);
    let socket = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut sockets) => sockets.next(),
        _ => None,
    });
    socket.map(Netlink).ok_or_else(|| Fault::lost(action()))
}

fn open_and_send(network: BorrowedFd, to: &UnixStream) -> io::Result<()> {
    namespaces::enter_owner(network)?;
    rustix::thread::move_into_link_name_space(network, Some(LinkNameSpaceType::Network))?;
    let netlink = Netlink::open()?;
    let sockets = [netlink.0.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&sockets));
    rustix::net::sendmsg(to, &[IoSlice::new(&[0])], &mut control, SendFlags::empty())?;
    Ok(())
}
