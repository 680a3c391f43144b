//! Who reaches whom in a group, at which address and by which name.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::Ipv4Net;
use sandboxer_guest::plan::peers::Peer;

use super::fields::Fields;
use super::spec::Spec;
use crate::compose::mistake;
use crate::{Error, ErrorCode, Result};

const DEFAULT: &str = "default";
/// The network of `network_mode: bridge`, which is not the project's own.
const BRIDGE: &str = "(bridge)";
const MAX_NETWORKS: usize = 64;
/// The kernel's limit.
const MAX_HOSTNAME: usize = 64;

pub struct Network {
    name: String,
    is_internal: bool,
    subnet: Ipv4Net,
}

/// What a service says of its networks.
pub struct Networking {
    pub is_the_hosts: bool,
    pub hostname: String,
    /// What its peers call it on every network.
    names: Vec<String>,
    attachments: Vec<Attachment>,
    /// Other services, each with a name that only this one has for it.
    pub links: Vec<(String, String)>,
    extra_hosts: Vec<(String, IpAddr)>,
}

struct Attachment {
    network: usize,
    aliases: Vec<String>,
    address: Option<Ipv4Addr>,
}

/// A service's place in the group's networks.
pub struct Wiring {
    /// Whether any of its networks leads out of the group.
    pub has_way_out: bool,
    pub addresses: Vec<Ipv4Addr>,
    pub peers: Vec<Peer>,
    pub hosts: Vec<(String, IpAddr)>,
}

impl Network {
    pub fn read_all(top: &mut Fields) -> Result<Vec<Self>> {
        let mut tables = top.tables("networks")?;
        if tables.len() > MAX_NETWORKS {
            return Err(Error::new(
                ErrorCode::TooLarge,
                format!("a group may have {MAX_NETWORKS} networks"),
            ));
        } else if tables.iter().all(|(name, _)| name != DEFAULT) {
            tables.push((DEFAULT.into(), top.table("networks")?));
        }
        tables.push((BRIDGE.into(), top.table("networks")?));
        let mut networks = Vec::new();
        for ((name, mut fields), number) in tables.into_iter().zip(0..) {
            fields.skip(&["attachable", "driver"]);
            let mut ipam = fields.table("ipam")?;
            ipam.skip(&["driver"]);
            let mut subnet = None;
            for mut config in ipam.list("config")? {
                // No router stands between two services.
                config.skip(&["gateway"]);
                subnet = subnet.or(config.parsed("subnet")?);
                config.finish()?;
            }
            let subnet =
                subnet.unwrap_or(Ipv4Net::new_assert(Ipv4Addr::new(10, 89, number, 0), 24));
            let is_internal = fields.flag("internal")?.unwrap_or_default();
            ipam.finish().and(fields.finish())?;
            networks.push(Self { name, is_internal, subnet });
        }
        Ok(networks)
    }
}

/// These go into `/etc/hosts` and `no_proxy`.
fn check_name(fields: &Fields, key: &str, name: &str) -> Result<()> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    match (1..=253).contains(&name.len()) && name.chars().all(is_plain) {
        true => Ok(()),
        false => Err(fields.wrong(key, format!("{name:?} cannot be a host's name"))),
    }
}

impl Networking {
    pub fn read(service: &str, fields: &mut Fields, networks: &[Network]) -> Result<Self> {
        let hostname = fields.text("hostname")?;
        let names: Vec<_> =
            [Some(service.into()), hostname.clone(), fields.text("container_name")?]
                .into_iter()
                .flatten()
                .collect();
        names.iter().try_for_each(|name| check_name(fields, "hostname", name))?;

        let mode = fields.text("network_mode")?;
        let mut tables = fields.tables("networks")?;
        match mode.as_deref() {
            Some(_) if !tables.is_empty() => {
                return Err(fields.wrong("networks", "it cannot stand beside `network_mode`"));
            }
            None if tables.is_empty() => tables.push((DEFAULT.into(), fields.table("networks")?)),
            Some("bridge" | DEFAULT) => tables.push((BRIDGE.into(), fields.table("networks")?)),
            None | Some("none" | "host") => {}
            Some(other) => return Err(fields.refuse("network_mode", other)),
        }
        let mut attachments = Vec::new();
        for (name, mut table) in tables {
            let network = networks.iter().position(|network| network.name == name);
            let network = network
                .ok_or_else(|| fields.wrong("networks", format!("there is no network {name:?}")))?;
            let aliases = table.texts("aliases")?;
            aliases.iter().try_for_each(|alias| check_name(&table, "aliases", alias))?;
            attachments.push(Attachment {
                network,
                aliases,
                address: table.parsed("ipv4_address")?,
            });
            table.finish()?;
        }

        let mut links = Vec::new();
        for link in fields.texts("links")? {
            let (other, alias) = link.split_once(':').unwrap_or((&link, &link));
            check_name(fields, "links", alias)?;
            links.push((other.into(), alias.into()));
        }
        let mut extra_hosts = Vec::new();
        for (name, address) in fields.variables("extra_hosts")? {
            check_name(fields, "extra_hosts", &name)?;
            let parsed = address.trim_matches(['[', ']']).parse();
            extra_hosts.push((name, parsed.map_err(|_| fields.refuse("extra_hosts", &address))?));
        }
        let hostname = hostname.as_deref().unwrap_or(service).chars().take(MAX_HOSTNAME).collect();
        Ok(Self {
            is_the_hosts: mode.as_deref() == Some("host"),
            hostname,
            names,
            attachments,
            links,
            extra_hosts,
        })
    }
}

/// For each service, its address on each of its networks.
fn addresses(spec: &Spec) -> Result<Vec<Vec<Ipv4Addr>>> {
    let attachments = || spec.services.iter().map(|service| &service.networking.attachments);
    let mut taken = Vec::new();
    for Attachment { network, address, .. } in attachments().flatten() {
        let (Some(address), Network { name, subnet, .. }) = (address, &spec.networks[*network])
        else {
            continue;
        };
        if !subnet.contains(address) || taken.contains(address) {
            return Err(mistake(format!("{address} is no free address of the network {name:?}")));
        }
        taken.push(*address);
    }
    let mut choose = |attachment: &Attachment| {
        let Network { name, subnet, .. } = &spec.networks[attachment.network];
        // As in Docker, the first is kept for a router.
        let free = || subnet.hosts().skip(1).find(|address| !taken.contains(address));
        let address = attachment.address.or_else(free);
        taken.extend(address);
        address.ok_or_else(|| mistake(format!("the network {name:?} has too few addresses")))
    };
    attachments().map(|own| own.iter().map(&mut choose).collect()).collect()
}

/// The wiring of each service.
pub fn wire(spec: &Spec) -> Result<Vec<Wiring>> {
    let addresses = addresses(spec)?;
    let wire_one = |number: usize| {
        let own = &spec.services[number].networking;
        let first = addresses[number].first().copied().unwrap_or(Ipv4Addr::LOCALHOST);
        let mut hosts = own.extra_hosts.clone();
        hosts.push((own.hostname.clone(), first.into()));
        let mut peers = Vec::new();
        for (other, service) in spec.services.iter().enumerate() {
            let mut peer = Peer { number: other as u32, addresses: Vec::new() };
            for (theirs, address) in service.networking.attachments.iter().zip(&addresses[other]) {
                let Some(shared) =
                    own.attachments.iter().position(|it| it.network == theirs.network)
                else {
                    continue;
                };
                let linked = own
                    .links
                    .iter()
                    .filter(|(name, _)| *name == service.name)
                    .map(|(_, alias)| alias);
                let names = service.networking.names.iter().chain(&theirs.aliases).chain(linked);
                hosts.extend(names.map(|name| (name.clone(), (*address).into())));
                peer.addresses.push([addresses[number][shared], *address]);
            }
            peers.extend((other != number && !peer.addresses.is_empty()).then_some(peer));
        }
        let mut known = std::collections::HashSet::new();
        hosts.retain(|(name, _)| known.insert(name.clone()));
        let has_way_out = own.attachments.iter().any(|it| !spec.networks[it.network].is_internal);
        Wiring { has_way_out, addresses: addresses[number].clone(), peers, hosts }
    };
    let mut links = spec.services.iter().flat_map(|service| &service.networking.links);
    match links.find(|(name, _)| spec.number_of(name).is_none()) {
        Some((name, _)) => Err(mistake(format!("`links` names {name:?}, which is no service"))),
        None => Ok((0..spec.services.len()).map(wire_one).collect()),
    }
}
