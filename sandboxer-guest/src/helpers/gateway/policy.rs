//! Whether a connection is allowed, and if not, what would allow it. Nothing here touches a network.

use std::net::IpAddr;

use crate::plan::egress::{Destination, Host, Rule};
use crate::plan::gateway::{Mode, Settings, Upstream};

/// A connection that names more servers than this counts as unreadable.
const MAX_NAMED: usize = 16;
/// The last labels of names that only a local network has.
const LOCAL_DOMAINS: [&str; 6] = ["localhost", "localdomain", "local", "internal", "lan", "arpa"];

#[derive(Default)]
pub struct Policy {
    pub mode: Mode,
    pub upstream: Option<Upstream>,
    rules: Vec<Rule>,
    direct: Vec<Rule>,
}

/// Where an address lies, seen from the host.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    Internet,
    /// A public address on one of the host's own links.
    Link,
    /// One of the host's own, or one that is not public.
    Private,
}

/// All that is known of a connection, so that a later policy can judge it too.
#[derive(Clone)]
pub struct Flow {
    pub asked: Destination,
    /// `None` where only the name is known, as when an upstream proxy chooses the address.
    pub address: Option<(IpAddr, Scope)>,
    /// The other servers that the client has named within it.
    named: Vec<Host>,
    pub is_unreadable: bool,
}

#[derive(Debug, PartialEq)]
pub struct Refusal {
    pub destination: String,
    /// What was refused, and how to allow it.
    pub hint: String,
}

impl Flow {
    pub fn new(asked: Destination, address: Option<(IpAddr, Scope)>) -> Self {
        Self { asked, address, named: Vec::new(), is_unreadable: false }
    }

    pub fn add_name(&mut self, host: Host) {
        // An address chooses no other site than a client gets by naming none.
        if matches!(host, Host::Address(_)) || host == self.asked.host || self.named.contains(&host)
        {
            return;
        }
        if self.named.len() < MAX_NAMED { self.named.push(host) } else { self.is_unreadable = true }
    }
}

impl Policy {
    pub fn new(settings: Settings) -> Self {
        let parse = |texts: &[String]| texts.iter().filter_map(|text| Rule::parse(text)).collect();
        Self {
            mode: settings.mode,
            rules: parse(&settings.allow),
            direct: parse(settings.upstream.as_ref().map_or(&[], |it| &it.direct)),
            upstream: settings.upstream,
        }
    }

    pub fn lists(&self, destination: &Destination) -> bool {
        self.mode != Mode::None && self.rules.iter().any(|rule| rule.allows(destination))
    }

    pub fn lists_host(&self, host: &Host) -> bool {
        self.mode != Mode::None && self.rules.iter().any(|rule| rule.has_host(host))
    }

    /// The proxy that leads to `host`, if one does.
    pub fn upstream_for(&self, host: &Host) -> Option<&Upstream> {
        self.upstream.as_ref().filter(|_| !self.direct.iter().any(|rule| rule.has_host(host)))
    }

    /// Whether a DNS query for `host` may be answered.
    pub fn check_query(&self, host: &Host) -> Result<(), Refusal> {
        if self.mode == Mode::Internet || self.lists_host(host) {
            return Ok(());
        }
        let fix =
            format!("add \"{host}\" to network.allow, with its port unless that is 80 or 443");
        Err(self.refuse(host, &format!("{host} is not allowed; {fix}")))
    }

    /// Whether the name in `asked` may be looked up in order to connect to it.
    pub fn check_name(&self, asked: &Destination) -> Result<(), Refusal> {
        if self.mode == Mode::Internet || self.lists(asked) {
            return Ok(());
        }
        Err(self.refuse(asked, &format!("{asked} is not allowed; {}", fix(asked))))
    }

    pub fn check(&self, flow: &Flow) -> Result<(), Refusal> {
        let asked = &flow.asked;
        if flow.address.is_some_and(|(address, _)| self.lists(&asked.at(address))) {
            return Ok(());
        }
        self.check_name(asked)?;
        let is_listed = self.lists(asked);
        match flow.address {
            Some((_, Scope::Internet)) => {}
            Some((_, Scope::Link)) if is_listed => {}
            Some((address, _)) => {
                let reached = asked.at(address);
                let subject = match asked.host {
                    Host::Name(_) => format!("{asked} leads to {}, which", reached.host),
                    Host::Address(_) => asked.to_string(),
                };
                let why = "is not public, or is on the host's own network";
                return Err(self.refuse(asked, &format!("{subject} {why}; {}", fix(&reached))));
            }
            None if !is_listed && is_local_name(&asked.host) => {
                return Err(self.refuse(asked, &format!("{asked} is not public; {}", fix(asked))));
            }
            None => {}
        }
        if self.mode == Mode::Internet {
            return Ok(());
        }
        for host in &flow.named {
            self.check_name(&Destination { host: host.clone(), port: asked.port })?;
        }
        if flow.is_unreadable {
            let hint = format!(
                "it is unclear which site a client of {asked} asks for; add the server's address to network.allow"
            );
            return Err(self.refuse(asked, &hint));
        }
        Ok(())
    }

    /// Whether UDP may go where `flow` leads.
    pub fn check_udp(&self, flow: &Flow) -> Result<(), Refusal> {
        let asked = &flow.asked;
        let is_public = !matches!(flow.address, Some((_, Scope::Private)));
        let why = if self.mode == Mode::Allowlist {
            "an allowlist is for TCP; set network.mode to \"internet\""
        } else if is_public && self.upstream_for(&asked.host).is_some() {
            "network.proxy carries only TCP"
        } else if flow.address.is_none() {
            "a private server's name in network.allow is for TCP; use its address"
        } else {
            return self.check(flow);
        };
        Err(self.refuse(asked, &format!("UDP to {asked} is not allowed: {why}")))
    }

    fn refuse(&self, destination: &impl ToString, hint: &str) -> Refusal {
        let destination = destination.to_string();
        let hint = match self.mode {
            Mode::None => format!("{destination} is not allowed, since network.mode is \"none\""),
            _ => hint.into(),
        };
        Refusal { destination, hint }
    }
}

fn fix(missing: &Destination) -> String {
    format!("add \"{}\" to network.allow", missing.as_rule())
}

fn is_local_name(host: &Host) -> bool {
    let Host::Name(name) = host else { return false };
    name.rsplit_once('.').is_none_or(|(_, last)| LOCAL_DOMAINS.contains(&last))
}

#[test]
fn a_flow_is_judged_by_its_name_its_address_and_what_it_names() {
    use {Mode::*, Scope::*};
    for (mode, asked, address, named, is_allowed) in [
        (Allowlist, "a.org", Some(("1.1.1.1", Scope::Internet)), "a.org", true),
        (Allowlist, "a.org", Some(("1.1.1.1", Scope::Internet)), "b.org", false),
        (Allowlist, "a.org", Some(("1.1.1.1", Link)), "a.org", true),
        (Allowlist, "a.org", Some(("169.254.169.254", Private)), "a.org", false),
        (Allowlist, "a.org", Some(("10.0.0.5", Private)), "b.org", true),
        (Allowlist, "1.1.1.1", Some(("1.1.1.1", Scope::Internet)), "a.org", false),
        (Mode::Internet, "b.org", Some(("1.1.1.1", Scope::Internet)), "c.org", true),
        (Mode::Internet, "b.org", Some(("1.1.1.1", Link)), "b.org", false),
        (Mode::Internet, "10.0.0.6", Some(("10.0.0.6", Private)), "a.org", false),
        (Mode::Internet, "b.org", Option::None, "b.org", true),
        (Mode::Internet, "metadata.internal", Option::None, "a.org", false),
        (Mode::Internet, "intranet", Option::None, "a.org", false),
        (None, "10.0.0.5", Some(("10.0.0.5", Private)), "a.org", false),
    ] {
        let allow = vec!["a.org".into(), "10.0.0.5".into()];
        let policy = Policy::new(Settings { mode, allow, ..Settings::default() });
        let address = address.map(|(address, scope)| (address.parse().unwrap(), scope));
        let mut flow = Flow::new(Destination::parse(asked, Some(443)).unwrap(), address);
        flow.add_name(Host::parse(named).unwrap());
        assert_eq!(policy.check(&flow).is_ok(), is_allowed, "{mode:?} {asked} {address:?} {named}");
    }
}
