//! The host's own addresses and links. They may be public, and with IPv6 they usually are.

use std::cell::RefCell;
use std::io;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use if_addrs::IfAddr;
use ipnet::IpNet;

use super::policy::Scope;
use crate::plan::egress::is_public;

/// A laptop changes networks while its sandboxes run.
const FRESH_FOR: Duration = Duration::from_secs(1);
/// An IPv6 link is at least this wide, though DHCPv6 gives its addresses a prefix of 128 bits.
const IPV6_LINK: u8 = 64;

#[derive(Default)]
pub struct Interfaces(RefCell<Option<(Instant, Vec<IpNet>)>>);

impl Interfaces {
    pub fn scope(&self, address: IpAddr) -> io::Result<Scope> {
        if !is_public(address) {
            return Ok(Scope::Private);
        }
        let mut known = self.0.borrow_mut();
        let fresh = match known.take().filter(|(read_at, _)| read_at.elapsed() < FRESH_FOR) {
            Some(fresh) => fresh,
            None => (Instant::now(), read()?),
        };
        let (_, links) = known.insert(fresh);
        Ok(if links.iter().any(|link| link.addr() == address) {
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
