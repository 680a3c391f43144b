//! What a compose file says of its networks, and of each service's place in them.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::Ipv4Net;

use super::fields::Fields;
use crate::{Error, ErrorCode, Result};

const DEFAULT: &str = "default";
/// The network of `network_mode: bridge`, which is not the project's own.
const BRIDGE: &str = "(bridge)";
const MAX_NETWORKS: usize = 64;
/// The kernel's limit.
const MAX_HOSTNAME: usize = 64;

pub struct Network {
    pub name: String,
    pub is_internal: bool,
    pub subnet: Ipv4Net,
}

/// What a service says of its networks.
pub struct Networking {
    pub is_the_hosts: bool,
    pub hostname: String,
    /// What its peers call it on every network.
    pub names: Vec<String>,
    pub attachments: Vec<Attachment>,
    /// Other services, each with a name that only this one has for it.
    pub links: Vec<(String, String)>,
    pub extra_hosts: Vec<(String, IpAddr)>,
}

pub struct Attachment {
    pub network: usize,
    pub aliases: Vec<String>,
    pub address: Option<Ipv4Addr>,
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
