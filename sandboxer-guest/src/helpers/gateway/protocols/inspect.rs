//! Which servers a client names within a connection, by TLS or by HTTP/1.
//!
//! Many sites share one address, and the name chooses among them. Bytes are inspected before they are passed
//! on, and none is held back: a server cannot act on a hello or a head before its last byte.

use std::mem;
use std::net::Ipv6Addr;

use super::http::{Body, Head, MAX_HEAD};
use super::tls::{self, Hello};
use crate::plan::egress::{DEFAULT_PORTS, Host};

/// A record's header, and the type of its first message.
const TLS_START: usize = 6;
/// The types of TLS records. A server may skip some before the hello.
const TLS_RECORDS: std::ops::RangeInclusive<u8> = 20..=23;
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0";

/// The bytes look like TLS or HTTP, but it is not certain which server they name.
#[derive(Debug, PartialEq)]
pub struct Unreadable;

pub struct Inspector {
    port: u16,
    state: State,
    /// What has come of the hello or the head.
    seen: Vec<u8>,
}

enum State {
    Start,
    Tls,
    FirstLine,
    Head,
    Body(Body),
    /// Another protocol, or TLS after its hello.
    Opaque,
}

impl Inspector {
    pub fn new(port: u16) -> Self {
        Self { port, state: State::Start, seen: Vec::new() }
    }

    /// Whether nothing more can be learnt.
    pub fn is_done(&self) -> bool {
        matches!(self.state, State::Opaque)
    }

    /// Takes the client's next bytes, and gives the hosts that they name.
    pub fn feed(&mut self, mut bytes: &[u8]) -> Result<Vec<Host>, Unreadable> {
        let mut hosts = Vec::new();
        while !bytes.is_empty() && !self.is_done() {
            // A failure leaves it opaque.
            let state = mem::replace(&mut self.state, State::Opaque);
            self.state = self.step(state, &mut bytes, &mut hosts)?;
        }
        if self.is_done() {
            self.seen = Vec::new();
        }
        Ok(hosts)
    }

    fn step(
        &mut self,
        state: State,
        bytes: &mut &[u8],
        hosts: &mut Vec<Host>,
    ) -> Result<State, Unreadable> {
        match state {
            State::Start => {
                *bytes = &bytes[bytes.iter().take_while(|byte| is_space(byte)).count()..];
                Ok(match bytes.first() {
                    None => State::Start,
                    Some(byte) if TLS_RECORDS.contains(byte) => State::Tls,
                    Some(byte) if byte.is_ascii_graphic() => State::FirstLine,
                    Some(_) => State::Opaque,
                })
            }
            State::Tls => {
                self.seen.extend(mem::take(bytes));
                self.read_hello(hosts)
            }
            State::FirstLine => {
                let is_whole = self.add_line(bytes) || self.seen.len() >= MAX_HEAD;
                // A server that sites share listens on the ports of the web. Elsewhere, gRPC may have no TLS.
                let is_web = DEFAULT_PORTS.contains(&self.port);
                let is_grpc = self.seen.starts_with(HTTP2_PREFACE) && !is_web;
                match is_whole {
                    false => Ok(State::FirstLine),
                    true if is_grpc || !is_request_line(&self.seen, is_web) => Ok(State::Opaque),
                    true => self.read_head(hosts),
                }
            }
            State::Head if self.add_line(bytes) || self.seen.len() >= MAX_HEAD => {
                self.read_head(hosts)
            }
            State::Body(mut body) => {
                *bytes = &bytes[body.take(bytes).map_err(|_| Unreadable)?..];
                // What follows may be another request, or the frames of a WebSocket.
                Ok(if body.is_done() { State::Start } else { State::Body(body) })
            }
            state => Ok(state),
        }
    }

    /// Moves `bytes` up to the end of a line, and says whether that came.
    fn add_line(&mut self, bytes: &mut &[u8]) -> bool {
        let end = bytes.iter().position(|byte| *byte == b'\n');
        let length = end.map_or(bytes.len(), |end| end + 1).min(MAX_HEAD - self.seen.len());
        let (line, rest) = bytes.split_at(length);
        self.seen.extend(line);
        *bytes = rest;
        line.ends_with(b"\n")
    }

    fn read_hello(&mut self, hosts: &mut Vec<Host>) -> Result<State, Unreadable> {
        // Elsewhere than on 443, a binary protocol may begin with a record's type by chance.
        match self.seen[..] {
            _ if self.seen.len() < TLS_START => return Ok(State::Tls),
            [tls::HANDSHAKE, 3, _, _, _, tls::CLIENT_HELLO, ..] => {}
            _ if self.port != 443 => return Ok(State::Opaque),
            _ => {}
        }
        match tls::read_hello(&self.seen[..self.seen.len().min(MAX_HEAD)]) {
            Hello::Incomplete if self.seen.len() < MAX_HEAD => Ok(State::Tls),
            Hello::Incomplete | Hello::Malformed => Err(Unreadable),
            Hello::Names(names) => {
                for name in names {
                    let name = str::from_utf8(&name).map_err(|_| Unreadable)?;
                    let address = name.parse::<Ipv6Addr>().ok().map(|it| Host::Address(it.into()));
                    hosts.push(Host::parse(name).or(address).ok_or(Unreadable)?);
                }
                Ok(State::Opaque)
            }
        }
    }

    fn read_head(&mut self, hosts: &mut Vec<Host>) -> Result<State, Unreadable> {
        let Some(head) = Head::parse(&self.seen).map_err(|_| Unreadable)? else {
            return Ok(State::Head);
        };
        self.seen.clear();
        for destination in head.destinations() {
            hosts.push(destination.map_err(|_| Unreadable)?.host);
        }
        Ok(State::Body(head.body().map_err(|_| Unreadable)?))
    }
}

/// Whitespace to a lenient server, which includes the vertical tab (RFC 9112, section 3).
fn is_space(byte: &u8) -> bool {
    byte.is_ascii_whitespace() || *byte == 0x0b
}

/// Whether a lenient server could take `line` for the first of a request. It may have been cut short.
fn is_request_line(line: &[u8], is_web: bool) -> bool {
    let is_cut = !line.ends_with(b"\n");
    let line = line.to_ascii_uppercase();
    let words: Vec<_> = line.split(is_space).filter(|it| !it.is_empty()).collect();
    let is_url = |word: &[u8]| word.windows(3).any(|window| window == b"://");
    match words[..] {
        [_, _, .., last] if last.starts_with(b"HTTP/") => true,
        // HTTP/0.9 has no version.
        [b"GET", target] if is_url(target) => true,
        [_, target, ..] if target.starts_with(b"/") || is_url(target) => is_cut || is_web,
        _ => is_cut && is_web,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The names in `bytes`, which must be the same however the bytes are divided.
    fn names(port: u16, bytes: &[u8]) -> Result<String, Unreadable> {
        let in_pieces_of = |size| {
            let mut inspector = Inspector::new(port);
            let hosts = bytes.chunks(size).map(|piece| inspector.feed(piece));
            let hosts = hosts.collect::<Result<Vec<_>, _>>()?.concat();
            Ok(hosts.iter().map(Host::to_string).collect::<Vec<_>>().join(" "))
        };
        assert_eq!(in_pieces_of(1), in_pieces_of(bytes.len()));
        in_pieces_of(7)
    }

    fn with_length(length_bytes: usize, bytes: &[u8]) -> Vec<u8> {
        [&bytes.len().to_be_bytes()[size_of::<usize>() - length_bytes..], bytes].concat()
    }

    fn hello(name: &str, record_size: usize) -> Vec<u8> {
        let list = with_length(2, &[&[0][..], &with_length(2, name.as_bytes())].concat());
        let extensions = with_length(2, &[&[0, 0][..], &with_length(2, &list)].concat());
        let body = [&[3; 34][..], &[0, 0, 2, 0x13, 1, 1, 0], &extensions].concat();
        let message = [&[1][..], &with_length(3, &body)].concat();
        let record = |fragment| [&[22, 3, 1][..], &with_length(2, fragment)].concat();
        message.chunks(record_size).flat_map(record).collect()
    }

    #[test]
    fn a_hello_gives_its_name_however_it_is_divided() {
        for record_size in [1, 5, 1000] {
            assert_eq!(names(8443, &hello("A.org", record_size)).unwrap(), "a.org");
        }
        assert_eq!(names(443, &hello("a.org\0.b.org", 1000)), Err(Unreadable));
        let after_an_alert = [&[21, 3, 1, 0, 2, 1, 0][..], &hello("a.org", 1000)].concat();
        assert_eq!(names(443, &after_an_alert), Err(Unreadable));
    }

    #[test]
    fn each_request_gives_its_hosts() {
        let requests = "\r\nPUT / HTTP/1.1\r\nHost: a.org\r\nContent-Length: 4\r\n\r\n\x00\x01\r\n\
            GET / HTTP/1.1\r\nUpgrade: websocket\r\nHost: b.org:80\r\n\r\n\
            GET http://c.org/ HTTP/1.1\nHost: d.org\n\n";
        assert_eq!(names(80, requests.as_bytes()).unwrap(), "a.org b.org c.org d.org");
        let long = format!("GET /{} HTTP/1.1\r\nHost: a.org\r\n\r\n", "a".repeat(MAX_HEAD));
        let lenient =
            ["GET http://a.org/\r\n", "GET  /  http/1.1\r\n", "GET /\r\nHost: a.org\r\n\r\n"];
        for request in
            lenient.into_iter().chain(["PRI * HTTP/2.0\r\n", &long, &"A".repeat(MAX_HEAD)])
        {
            assert_eq!(names(80, request.as_bytes()), Err(Unreadable), "{request:.40}");
        }
    }

    #[test]
    fn a_vertical_tab_hides_no_request() {
        assert_eq!(names(80, b"\x0bGET / HTTP/1.1\r\nHost: a.org\r\n\r\n").unwrap(), "a.org");
        assert_eq!(names(80, b"GET\x0b/\x0bHTTP/1.1\r\nHost: a.org\r\n\r\n"), Err(Unreadable));
    }

    #[test]
    fn other_protocols_pass() {
        let endless = "a".repeat(2 * MAX_HEAD);
        let starts =
            ["SSH-2.0-x\r\n", "*1\r\n", "\0\0\0\x08", "\x16\x01\0\0\0\0", "PRI * HTTP/2.0\r\n"];
        for start in starts.into_iter().chain([&*endless]) {
            let mut inspector = Inspector::new(5000);
            assert_eq!(inspector.feed(start.as_bytes()), Ok(Vec::new()));
            assert!(inspector.is_done(), "{start:.20}");
        }
    }
}
