//! Hosts and ports, in the one spelling that is judged and logged.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::DEFAULT_PORTS;

const MAX_NAME: usize = 253;

/// A name in lower case with no dot at its end, or an address.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Host {
    Name(String),
    Address(IpAddr),
}

/// What a workload asks for. As text it has only letters, digits and `._-:[]`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Destination {
    pub host: Host,
    pub port: u16,
}

impl Host {
    /// A name, an IPv4 address, or an IPv6 address in brackets.
    pub fn parse(text: &str) -> Option<Self> {
        if let Some(address) = text.strip_prefix('[') {
            let address: Ipv6Addr = address.strip_suffix(']')?.parse().ok()?;
            return Some(Self::Address(address.to_canonical()));
        } else if let Ok(address) = text.parse::<Ipv4Addr>() {
            return Some(Self::Address(address.into()));
        }
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let is_label = |label: &str| {
            (1..64).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        // A resolver would take `127.1` or `0x7f000001` for an address.
        let last = name.rsplit('.').next()?;
        let is_number = last.starts_with("0x") || last.bytes().all(|byte| byte.is_ascii_digit());
        (name.len() <= MAX_NAME && name.split('.').all(is_label) && !is_number)
            .then_some(Self::Name(name))
    }

    /// Whether it is `localhost`, or a name below that.
    pub fn is_localhost(&self) -> bool {
        matches!(self, Self::Name(name) if name.rsplit('.').next() == Some("localhost"))
    }
}

/// Splits `HOST:PORT`. What follows a colon within brackets is no port.
pub(super) fn split_port(authority: &str) -> (&str, Option<&str>) {
    match authority.rsplit_once(':').filter(|(_, port)| !port.contains(']')) {
        Some((host, port)) => (host, Some(port)),
        None => (authority, None),
    }
}

pub(super) fn parse_port(digits: &str) -> Option<u16> {
    digits.parse().ok().filter(|port| *port != 0 && !digits.starts_with('+'))
}

impl Destination {
    /// `HOST` or `HOST:PORT`. `None` if it is malformed, or has no port and there is no default.
    pub fn parse(authority: &str, default_port: Option<u16>) -> Option<Self> {
        let (host, port) = split_port(authority);
        Some(Self { host: Host::parse(host)?, port: port.map_or(default_port, parse_port)? })
    }

    /// The shortest entry of `network.allow` that would allow this destination.
    pub fn as_rule(&self) -> String {
        if DEFAULT_PORTS.contains(&self.port) { self.host.to_string() } else { self.to_string() }
    }

    /// This destination, with its name replaced by an `address` that the name resolved to.
    pub fn at(&self, address: IpAddr) -> Self {
        SocketAddr::new(address, self.port).into()
    }
}

impl From<SocketAddr> for Destination {
    fn from(address: SocketAddr) -> Self {
        Self { host: Host::Address(address.ip().to_canonical()), port: address.port() }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Address(IpAddr::V4(address)) => address.fmt(f),
            Self::Address(IpAddr::V6(address)) => write!(f, "[{address}]"),
        }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}
