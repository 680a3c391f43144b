//! Which destinations an allowlist lets a workload reach. Nothing here touches a network.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{Ipv4Net, Ipv6Net};

const DEFAULT_PORTS: [u16; 2] = [80, 443];
const MAX_NAME: usize = 253;

/// The blocks of IPv4 that are not the open internet.
const SPECIAL_V4: [Ipv4Net; 15] = [
    v4([0, 0, 0, 0], 8),
    v4([10, 0, 0, 0], 8),
    v4([100, 64, 0, 0], 10),
    v4([127, 0, 0, 0], 8),
    // Azure's virtual machines reach their host here.
    v4([168, 63, 129, 16], 32),
    v4([169, 254, 0, 0], 16),
    v4([172, 16, 0, 0], 12),
    v4([192, 0, 0, 0], 24),
    v4([192, 0, 2, 0], 24),
    v4([192, 88, 99, 0], 24),
    v4([192, 168, 0, 0], 16),
    v4([198, 18, 0, 0], 15),
    v4([198, 51, 100, 0], 24),
    v4([203, 0, 113, 0], 24),
    v4([224, 0, 0, 0], 3),
];
const GLOBAL_V6: Ipv6Net = v6(0x2000, 0, 3);
/// Within [`GLOBAL_V6`]: Teredo and other protocols, 6to4, and two blocks for documentation.
const SPECIAL_V6: [Ipv6Net; 4] =
    [v6(0x2001, 0, 23), v6(0x2002, 0, 16), v6(0x2001, 0xdb8, 32), v6(0x3fff, 0, 20)];
/// An address in this block leads to the IPv4 address in its last 32 bits.
const NAT64: Ipv6Net = v6(0x64, 0xff9b, 96);

const fn v4([a, b, c, d]: [u8; 4], prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), prefix)
}

const fn v6(a: u16, b: u16, prefix: u8) -> Ipv6Net {
    Ipv6Net::new_assert(Ipv6Addr::new(a, b, 0, 0, 0, 0, 0, 0), prefix)
}

/// A name in lower case with no dot at its end, or an address.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Host {
    Name(String),
    Address(IpAddr),
}

/// What a workload asks for. As text it has only letters, digits and `._-:[]`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Destination {
    pub host: Host,
    pub port: u16,
}

/// One entry of `network.allow`.
#[derive(Clone, Debug)]
pub struct Rule {
    host: Host,
    /// Whether it is `*.NAME`, which matches the names below `NAME` but not `NAME` itself.
    is_wildcard: bool,
    port: Option<u16>,
}

/// `HOST` or `HOST:PORT`, with an IPv6 address in brackets.
fn split(authority: &str) -> Option<(Host, Option<u16>)> {
    let (host, port) = match authority.rsplit_once(':').filter(|_| !authority.ends_with(']')) {
        Some((host, digits)) if digits.bytes().all(|byte| byte.is_ascii_digit()) => {
            (host, Some(digits.parse().ok().filter(|port| *port != 0)?))
        }
        _ => (authority, None),
    };
    if let Some(address) = host.strip_prefix('[') {
        let address: Ipv6Addr = address.strip_suffix(']')?.parse().ok()?;
        return Some((Host::Address(address.to_canonical()), port));
    } else if let Ok(address) = host.parse::<Ipv4Addr>() {
        return Some((Host::Address(address.into()), port));
    }
    let name = host.strip_suffix('.').unwrap_or(host).to_ascii_lowercase();
    let is_label = |label: &str| {
        (1..64).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    // A resolver would take `127.1` or `0x7f000001` for an address.
    let last = name.rsplit('.').next()?;
    let is_number = last.starts_with("0x") || last.bytes().all(|byte| byte.is_ascii_digit());
    (name.len() <= MAX_NAME && name.split('.').all(is_label) && !is_number)
        .then_some((Host::Name(name), port))
}

impl Destination {
    /// `None` if it is malformed, or has no port and there is no default.
    pub fn parse(authority: &str, default_port: Option<u16>) -> Option<Self> {
        let (host, port) = split(authority)?;
        Some(Self { host, port: port.or(default_port)? })
    }

    /// The shortest entry of `network.allow` that would allow this destination.
    pub fn as_rule(&self) -> String {
        if DEFAULT_PORTS.contains(&self.port) { self.host.to_string() } else { self.to_string() }
    }

    /// Whether any of `rules` names this destination.
    pub fn is_listed(&self, rules: &[Rule]) -> bool {
        rules.iter().any(|rule| {
            let is_host = match (&rule.host, &self.host) {
                (Host::Name(parent), Host::Name(name)) if rule.is_wildcard => {
                    name.strip_suffix(parent).is_some_and(|below| below.ends_with('.'))
                }
                (listed, host) => listed == host,
            };
            is_host
                && rule.port.map_or(DEFAULT_PORTS.contains(&self.port), |port| port == self.port)
        })
    }

    /// This destination, with its name replaced by an `address` that the name resolved to.
    pub fn at(&self, address: IpAddr) -> Self {
        Self { host: Host::Address(address.to_canonical()), port: self.port }
    }

    /// Whether a listed name may resolve to this address: a public one, or one that is itself listed.
    pub fn is_allowed_address(&self, rules: &[Rule]) -> bool {
        matches!(self.host, Host::Address(address) if is_public(address)) || self.is_listed(rules)
    }
}

impl Rule {
    /// `NAME`, `*.NAME` or an address, and an optional `:PORT`.
    pub fn parse(text: &str) -> Option<Self> {
        let is_wildcard = text.starts_with("*.");
        let (host, port) = split(text.strip_prefix("*.").unwrap_or(text))?;
        (!is_wildcard || matches!(host, Host::Name(_))).then_some(Self { host, is_wildcard, port })
    }
}

fn is_public(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => !SPECIAL_V4.iter().any(|block| block.contains(&address)),
        IpAddr::V6(address) if NAT64.contains(&address) => {
            is_public(Ipv4Addr::from_bits(address.to_bits() as u32).into())
        }
        IpAddr::V6(address) => {
            GLOBAL_V6.contains(&address) && !SPECIAL_V6.iter().any(|block| block.contains(&address))
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    fn rules(texts: &[&str]) -> Vec<Rule> {
        texts.iter().map(|text| Rule::parse(text).unwrap()).collect()
    }

    #[test]
    fn a_rule_names_exactly_what_it_says() {
        let rules =
            rules(&["PyPI.org.", "*.example.com", "example.net:8443", "10.0.0.5:81", "[fd00::1]"]);
        let is_listed = |text: &str| Destination::parse(text, Some(443)).unwrap().is_listed(&rules);
        for text in "pypi.org PYPI.ORG.:80 a.example.com a.b.example.com example.net:8443 10.0.0.5:81 [::ffff:10.0.0.5]:81 [fd00:0::1]".split(' ') {
            assert!(is_listed(text), "{text}");
        }
        for text in "pypi.org:22 a.pypi.org pypi.org.evil.net example.com badexample.com example.net 10.0.0.5".split(' ') {
            assert!(!is_listed(text), "{text}");
        }
    }

    #[test]
    fn what_could_be_read_two_ways_is_malformed() {
        let texts = "|*|*.|a..b|a b|a/b|u@a|a:0|a:65536|a:+1|a:|::1|[a]|[::1%1]|127.1|0x7f000001|0177.0.0.1|2130706433|é.org|a\"|*.10.0.0.1|a.*.b";
        for text in texts.split('|') {
            assert!(Rule::parse(text).is_none(), "{text:?}");
            assert!(Destination::parse(text, Some(80)).is_none(), "{text:?}");
        }
    }

    #[test]
    fn a_name_may_lead_inward_only_to_a_listed_address() {
        let name = Destination::parse("example.com:443", None).unwrap();
        let rules = rules(&["example.com", "10.0.0.5"]);
        let is_allowed_address =
            |address: &str| name.at(address.parse().unwrap()).is_allowed_address(&rules);
        for address in "1.1.1.1 172.32.0.1 100.128.0.1 223.255.255.255 2606:4700::1 2001:200::1 3fff:1000::1 64:ff9b::101:101 10.0.0.5 ::ffff:10.0.0.5".split(' ') {
            assert!(is_allowed_address(address), "{address}");
        }
        let inward = "0.0.0.0 127.0.0.2 10.0.0.6 172.31.255.255 192.168.1.1 169.254.169.254 100.100.100.200 168.63.129.16 224.0.0.1 \
            255.255.255.255 :: ::1 ::127.0.0.1 ::ffff:127.0.0.1 64:ff9b::7f00:1 64:ff9b:1::1 2002:7f00:1:: 2001::1 2001:1ff::1 2001:db8::1 3fff:fff::1 4000::1 fe80::1 fd00:ec2::254 ff02::1";
        for address in inward.split_whitespace() {
            assert!(!is_allowed_address(address), "{address}");
        }
    }
}
