//! One entry of `network.allow`.

use std::net::Ipv6Addr;

use ipnet::IpNet;

use super::destination::{parse_port, split_port};
use super::{DEFAULT_PORTS, Destination, Host, address};

/// The hosts and the ports that an entry names. Two spellings of one entry are equal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    hosts: Hosts,
    ports: Ports,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Hosts {
    One(Host),
    /// `*.NAME`, which matches the names below `NAME` but not `NAME` itself.
    Below(String),
    Range(IpNet),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Ports {
    Default,
    One(u16),
    All,
}

impl Rule {
    /// `NAME`, `*.NAME`, an address or `ADDRESS/BITS`, and an optional `:PORT` or `:*`.
    pub fn parse(text: &str) -> Option<Self> {
        // A range of IPv6 needs no brackets, since its prefix length ends it.
        let (hosts, port) = match split_port(text) {
            (_, Some(rest)) if rest.contains('/') => (text, None),
            parts => parts,
        };
        let ports = match port {
            None => Ports::Default,
            Some("*") => Ports::All,
            Some(digits) => Ports::One(parse_port(digits)?),
        };
        Some(Self { hosts: Hosts::parse(hosts)?, ports })
    }

    /// Whether it names `host`, on any port.
    pub fn has_host(&self, host: &Host) -> bool {
        match (&self.hosts, host) {
            (Hosts::One(listed), host) => listed == host,
            (Hosts::Below(parent), Host::Name(name)) => {
                name.strip_suffix(parent).is_some_and(|below| below.ends_with('.'))
            }
            (Hosts::Range(range), Host::Address(address)) => address::covers(range, *address),
            _ => false,
        }
    }

    /// Whether it names the destination's host, on the destination's port.
    pub fn allows(&self, destination: &Destination) -> bool {
        self.ports.has(destination.port) && self.has_host(&destination.host)
    }

    /// Whether some destination is allowed by both entries.
    pub fn overlaps(&self, other: &Self) -> bool {
        let shares_port = match (self.ports, other.ports) {
            (Ports::One(port), ports) | (ports, Ports::One(port)) => ports.has(port),
            _ => true,
        };
        shares_port && (self.has_host(&other.hosts.first()) || other.has_host(&self.hosts.first()))
    }

    /// Whether it is an address that is not public, or a range of such. The widest is `fc00::/7`.
    pub fn is_for_private_addresses(&self) -> bool {
        match &self.hosts {
            Hosts::One(Host::Address(only)) => !address::is_public(*only),
            Hosts::Range(range) => {
                range.prefix_len() >= 7
                    && ![range.network(), range.broadcast()].into_iter().any(address::is_public)
            }
            _ => false,
        }
    }

    /// Whether it is for `localhost`, which inside is the sandbox itself.
    pub fn is_for_localhost(&self) -> bool {
        self.hosts.first().is_localhost()
    }
}

impl Hosts {
    fn parse(text: &str) -> Option<Self> {
        if let Some((address, bits)) = text.split_once('/') {
            let address = match Host::parse(address) {
                Some(Host::Address(address)) => address,
                _ => address.parse::<Ipv6Addr>().ok()?.into(),
            };
            return Some(Self::Range(IpNet::new(address, bits.parse().ok()?).ok()?.trunc()));
        }
        match text.strip_prefix("*.").map(Host::parse) {
            Some(Some(Host::Name(parent))) => Some(Self::Below(parent)),
            Some(_) => None,
            None => Host::parse(text).map(Self::One),
        }
    }

    /// One of the hosts, which any wider entry matches too.
    fn first(&self) -> Host {
        match self {
            Self::One(host) => host.clone(),
            Self::Below(parent) => Host::Name(format!("*.{parent}")),
            Self::Range(range) => Host::Address(range.network()),
        }
    }
}

impl Ports {
    fn has(self, port: u16) -> bool {
        match self {
            Self::Default => DEFAULT_PORTS.contains(&port),
            Self::One(listed) => listed == port,
            Self::All => true,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_listed(rules: &str, destination: &str) -> bool {
        let destination = Destination::parse(destination, Some(443)).unwrap();
        rules.split(' ').any(|text| Rule::parse(text).unwrap().allows(&destination))
    }

    #[test]
    fn a_rule_names_exactly_what_it_says() {
        let rules = "PyPI.org. *.example.com example.net:8443 10.0.0.5:81 [fd00::1] 10.1.2.3/16:* fd01::/16 \
            [fd02::]/16:22";
        let listed = "pypi.org PYPI.ORG.:80 a.example.com a.b.example.com example.net:8443 10.0.0.5:81 \
            [::ffff:10.0.0.5]:81 [fd00:0::1] 10.1.255.1:5432 [fd01::9] [fd02::9]:22";
        for text in listed.split(' ') {
            assert!(is_listed(rules, text), "{text}");
        }
        let unlisted = "pypi.org:22 a.pypi.org pypi.org.evil.net example.com badexample.com example.net \
            10.0.0.5 10.2.0.0 [fd01::9]:22 [fd02::9]";
        for text in unlisted.split(' ') {
            assert!(!is_listed(rules, text), "{text}");
        }
    }

    #[test]
    fn a_wide_range_opens_neither_the_host_nor_a_metadata_service() {
        let guarded = "127.0.0.1 0.0.0.0 169.254.169.254 100.100.100.200 192.0.0.192 [::1] [::] \
            [fd00:ec2::254] [fd20:ce::254] [fd00:c1::a9fe:a9fe] [fd00:a9fe:a9fe::1] [fd00:42::42]";
        for text in guarded.split(' ') {
            assert!(!is_listed("0.0.0.0/0 ::/0 100.64.0.0/10 fd00::/8", text), "{text}");
            assert!(is_listed(text, text), "{text}");
        }
        assert!(is_listed("127.0.0.0/8", "127.0.0.1") && is_listed("0.0.0.0/0", "10.0.0.1"));
    }

    #[test]
    fn what_could_be_read_two_ways_is_malformed() {
        let texts = "|*|*.|a..b|a b|a/b|a/8|u@a|a:0|a:65536|a:+1|a:|::1|fd00::1:80|[a]|[::1%1]|127.1|0x7f000001|\
            0177.0.0.1|2130706433|é.org|a\"|*.10.0.0.1|a.*.b|10.0.0.0/33|10.0.0.0/|10.0/8";
        for text in texts.split('|') {
            assert!(Rule::parse(text).is_none(), "{text:?}");
            assert!(Destination::parse(text, Some(80)).is_none(), "{text:?}");
        }
    }

    #[test]
    fn rules_overlap_where_they_share_a_host_and_a_port() {
        let overlap = |a, b| Rule::parse(a).unwrap().overlaps(&Rule::parse(b).unwrap());
        assert!(overlap("*.a.org", "b.a.org:443") && overlap("*.b.a.org:*", "*.a.org:22"));
        assert!(overlap("10.0.0.5", "10.0.0.0/8:*"));
        assert!(!overlap("*.a.org", "a.org") && !overlap("a.org", "a.org:22"));
    }
}
