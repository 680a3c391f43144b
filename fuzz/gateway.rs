//! All that a gateway parses of a workload's: packets, DNS queries, requests to the proxy, and the start of a
//! connection. Each input is given to each parser.
#![no_main]
#![allow(dead_code)]

use protocols::dns::{self, Query};
use protocols::http::{self, Head};
use protocols::inspect::Inspector;
use protocols::packet::{Packet, Unreachable};
use sandboxer_guest::plan;
use sandboxer_guest::plan::egress::{Destination, Host, Rule};

#[path = "../sandboxer-guest/src/helpers/gateway/protocols/mod.rs"]
mod protocols;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    request(bytes);
    connection(bytes);
    query(bytes);
    packet(bytes);
    rule(bytes);
});

/// What is passed on must name the host that was judged, once, and have the same body.
fn request(bytes: &[u8]) {
    let head = match Head::parse(bytes) {
        Ok(Some(head)) => head,
        Ok(None) => return assert!(bytes.len() < http::MAX_HEAD),
        Err(rejection) => return assert_eq!(rejection.response().matches("\r\n").count(), 5),
    };
    let Some(Ok(to)) = head.destinations().next() else { return };
    assert_eq!(Destination::parse(&to.to_string(), None).as_ref(), Some(&to));
    // The proxy's own `Host` may take a head past a limit, which is then the server's to judge.
    match Head::parse(&head.for_server(&to)) {
        _ if head.is_connect() => {}
        Ok(onward) => {
            let onward = onward.unwrap();
            assert_eq!(onward.destinations().collect::<Vec<_>>(), [Ok(to)]);
            assert_eq!(onward.body(), head.body());
        }
        Err(rejection) => assert_eq!(rejection.0, 431),
    }
}

/// The names must not depend on how the bytes are divided.
fn connection(bytes: &[u8]) {
    for port in [443, 5000] {
        let in_pieces_of = |size| {
            let mut inspector = Inspector::new(port);
            let hosts = bytes.chunks(size).map(|piece| inspector.feed(piece));
            hosts.collect::<Result<Vec<_>, _>>().map(|hosts| hosts.concat())
        };
        assert_eq!(in_pieces_of(3), in_pieces_of(bytes.len() + 1));
    }
}

/// The host's name server must be asked for the name that was judged.
fn query(bytes: &[u8]) {
    dns::addresses(bytes);
    let Some(query) = Query::parse(bytes) else { return };
    query.answer(simple_dns::RCODE::NoError, Some([198, 18, 0, 1].into()));
    if let (Some(name), Some(onward)) = (query.name(), query.onward()) {
        assert_eq!(Query::parse(&onward).unwrap().name(), Some(name));
    }
}

/// The SYN that is repeated must be for the ends that were judged.
fn packet(bytes: &[u8]) {
    let origin = match Packet::parse(bytes) {
        Some(Packet::Syn(origin, syn)) => {
            let repeated = origin.repeat(&syn).unwrap();
            assert!(
                matches!(Packet::parse(&repeated), Some(Packet::Syn(it, _)) if it.ends == origin.ends)
            );
            origin.reset(&syn).unwrap();
            origin
        }
        Some(Packet::Datagram(origin, payload)) => {
            origin.datagram(payload).unwrap();
            origin
        }
        Some(Packet::Ping(origin)) => origin,
        None => return,
    };
    origin.unreachable(Unreachable::Prohibited).unwrap();
}

/// The entry that a refusal suggests must allow what was refused.
fn rule(bytes: &[u8]) {
    let Ok(text) = str::from_utf8(bytes) else { return };
    Rule::parse(text);
    if let Some(destination) = Destination::parse(text, Some(443)) {
        assert!(Rule::parse(&destination.as_rule()).unwrap().allows(&destination));
        assert_eq!(Host::parse(&destination.host.to_string()), Some(destination.host));
    }
}
