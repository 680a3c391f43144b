//! Who reaches whom in a group, at which address and by which name.

use std::net::{IpAddr, Ipv4Addr};

use sandboxer_guest::plan::peers::Peer;

use super::networks::{Attachment, Network};
use super::spec::Spec;
use crate::Result;
use crate::compose::mistake;

/// A service's place in the group's networks.
pub struct Wiring {
    /// Whether any of its networks leads out of the group.
    pub has_way_out: bool,
    pub addresses: Vec<Ipv4Addr>,
    pub peers: Vec<Peer>,
    pub hosts: Vec<(String, IpAddr)>,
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
