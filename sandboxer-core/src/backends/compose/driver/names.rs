//! How services on a closed network find each other, and nothing else.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use serde_json::{Value, json};

use super::project::{PROJECT_LABEL, Project};
use crate::compose::entries;
use crate::compose::vetting::OPEN_NETWORK;
use crate::profile::NetworkMode;
use crate::{Error, ErrorCode, Result};

/// The first release of Docker in which no internal network passes a query on (CVE-2024-29018).
const DOCKER_WITH_CLOSED_DNS: u32 = 26;

impl Project<'_> {
    /// Podman's DNS needs an address of the host on the network, at which every server of the host
    /// answers too. So its closed networks get none, and each service has its peers in `/etc/hosts`.
    pub async fn name_services_without_dns(&self, document: &mut Value) -> Result<()> {
        let mut closed = Vec::new();
        for (key, network) in document.get_mut("networks").into_iter().flat_map(entries) {
            // One with more settings has been allowed as a privilege, and is left to Compose.
            let is_plain =
                ["external", "ipam", "driver_opts"].iter().all(|it| network.get(it).is_none())
                    && network.get("driver").is_none_or(|driver| driver == "bridge");
            if network.get("internal") == Some(&Value::Bool(true)) && is_plain {
                let name = format!("{}_{key}", self.context.id());
                closed.push((key.clone(), self.make_network(&name).await?));
                *network = json!({ "name": name, "external": true });
            }
        }
        for (key, subnet) in closed {
            give_addresses(&mut document["services"], &key, subnet);
        }
        Ok(())
    }

    /// Gives the first address of the subnet that Podman has chosen.
    async fn make_network(&self, name: &str) -> Result<Ipv4Addr> {
        let label = format!("--label={PROJECT_LABEL}={}", self.context.id());
        self.engine(&["network", "create", "--internal", "--disable-dns", &label, name]).await?;
        let said = self.engine(&["network", "inspect", name]).await?;
        let networks: Value = serde_json::from_str(&said).unwrap_or_default();
        let subnet = networks[0]["subnets"][0]["subnet"].as_str().unwrap_or_default();
        subnet.split('/').next().and_then(|address| address.parse().ok()).ok_or_else(|| {
            Error::new(ErrorCode::BackendFailed, format!("Podman gave {name} no IPv4 subnet"))
                .with_hint("several services on a closed network need Podman 4 or later")
        })
    }

    /// An older Docker asks a resolver on the host's loopback from the host's own network, and so also
    /// for a container that has lost its way out. It asks any other from the container's.
    pub async fn close_dns_after_setup(&self, service: &mut Value) -> Result<()> {
        let loses_network =
            service.get("networks").is_some_and(|it| it.get(OPEN_NETWORK).is_some())
                && self.context.profile().network.mode != NetworkMode::Open;
        if !loses_network || service.get("dns").is_some_and(|dns| *dns != json!([])) {
            return Ok(());
        }
        let version = self.engine(&["version", "--format={{.Server.Version}}"]).await?;
        let major = version.split('.').next().and_then(|major| major.trim().parse::<u32>().ok());
        if major.is_some_and(|major| major >= DOCKER_WITH_CLOSED_DNS) {
            return Ok(());
        }
        // The second has the servers behind systemd's stub.
        let files = ["/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"];
        let settings = self.runner.script(r#"cat "$@" 2>/dev/null || true"#, files).await?;
        if let Some(servers) = servers_in_place_of_loopback(&settings)? {
            service["dns"] = json!(servers);
        }
        Ok(())
    }
}

/// `None` if no name server in `resolv_conf` is on the loopback.
fn servers_in_place_of_loopback(resolv_conf: &str) -> Result<Option<Vec<IpAddr>>> {
    let (loopback, others): (Vec<_>, Vec<_>) = resolv_conf
        .lines()
        .filter_map(|line| line.trim().strip_prefix("nameserver")?.trim().parse::<IpAddr>().ok())
        .partition(IpAddr::is_loopback);
    if loopback.is_empty() {
        return Ok(None);
    }
    if others.is_empty() {
        let message =
            "after setup, this Docker would go on passing DNS queries out (CVE-2024-29018)";
        return Err(Error::new(ErrorCode::Unsupported, message).with_hint(
            "upgrade Docker on the SSH host to 26, or give the service a `dns` server",
        ));
    }
    Ok(Some(others))
}

/// Gives each service on the network `key` an address, and the names of them all.
fn give_addresses(services: &mut Value, key: &str, subnet: Ipv4Addr) {
    let is_on_it = |service: &Value| service["networks"].get(key).is_some();
    let texts = |list: &Value| -> Vec<String> {
        let items = list.as_array().into_iter().flatten();
        items.filter_map(|item| item.as_str().map(Into::into)).collect()
    };
    // The first address after the subnet's own is kept for a gateway.
    let free = (subnet.to_bits() + 2..).map(Ipv4Addr::from_bits);
    let mut addresses = BTreeMap::new();
    for ((name, service), address) in entries(services).filter(|(_, it)| is_on_it(it)).zip(free) {
        let attachment = &mut service["networks"][key];
        for name in attachment.get("aliases").map(texts).into_iter().flatten().chain([name.clone()])
        {
            addresses.insert(name, address);
        }
        attachment["ipv4_address"] = json!(address);
    }
    for (_, service) in entries(services).filter(|(_, it)| is_on_it(it)) {
        let mut hosts = match service.get("extra_hosts") {
            Some(Value::Object(hosts)) => hosts
                .iter()
                .map(|(name, address)| format!("{name}:{}", address.as_str().unwrap_or_default()))
                .collect(),
            list => list.map(texts).unwrap_or_default(),
        };
        hosts.extend(addresses.iter().map(|(name, address)| format!("{name}:{address}")));
        for link in service.get("links").map(texts).unwrap_or_default() {
            if let Some((target, alias)) = link.split_once(':')
                && let Some(address) = addresses.get(target)
            {
                hosts.push(format!("{alias}:{address}"));
            }
        }
        service["extra_hosts"] = json!(hosts);
    }
}

#[test]
fn a_resolver_on_the_loopback_is_replaced_or_refused() {
    let servers = servers_in_place_of_loopback;
    assert_eq!(servers("nameserver 192.0.2.1\n").unwrap(), None);
    let behind_a_stub = servers("nameserver 127.0.0.53\nnameserver 192.0.2.1\n").unwrap();
    assert_eq!(json!(behind_a_stub), json!(["192.0.2.1"]));
    assert_eq!(servers("nameserver ::1\n").unwrap_err().code(), ErrorCode::Unsupported);
}
