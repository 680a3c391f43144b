//! The host's own addresses and links. They may be public, and with IPv6 they usually are.

use std::cell::RefCell;
use std::io;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use if_addrs::IfAddr;
use ipnet::IpNet;

use super::policy::Scope;
use crate::plan::egress::is_public;
use crate::role::netlink::Netlink;

/// A laptop changes networks while its sandboxes run.
const FRESH_FOR: Duration = Duration::from_secs(1);
/// An IPv6 link is at least this wide, though DHCPv6 gives its addresses a prefix of 128 bits.
const IPV6_LINK: u8 = 64;

#[derive(Default)]
pub struct Interfaces(RefCell<Option<Known>>);

struct Known {
    read_at: Instant,
    links: Vec<IpNet>,
    /// A `local` route gives the host addresses that no interface has, such as those of a load balancer.
    routes: Netlink,
}

impl Interfaces {
    pub fn scope(&self, address: IpAddr) -> io::Result<Scope> {
        if !is_public(address) {
            return Ok(Scope::Private);
        }
        let mut known = self.0.borrow_mut();
        let fresh = match known.take().filter(|known| known.read_at.elapsed() < FRESH_FOR) {
            Some(fresh) => fresh,
            None => Known { read_at: Instant::now(), links: read()?, routes: Netlink::open()? },
        };
        let Known { links, routes, .. } = known.insert(fresh);
        Ok(if links.iter().any(|link| link.addr() == address) || routes.is_local(address) {
            Scope::Private
        } else if links.iter().any(|link| link.contains(&address)) {
            Scope::Link
        } else {
            Scope::Internet
        })
    }
}

fn read() -> io::Result<Vec<IpNet>> {
    let link = |interface: if_addrs::Interface| match interface.addr {
        IfAddr::V4(it) => IpNet::new(it.ip.into(), it.prefixlen).ok(),
        IfAddr::V6(it) => IpNet::new(it.ip.into(), it.prefixlen.min(IPV6_LINK)).ok(),
    };
    Ok(if_addrs::get_if_addrs()?.into_iter().filter_map(link).collect())
}
