//! Requests of HTTP/1: their heads, and where their bodies end.
//!
//! Whatever two servers could divide differently is refused, so that no request hides within another.

use crate::plan::egress::Destination;

pub const MAX_HEAD: usize = 32 << 10;
const MAX_HEADERS: usize = 100;
const MAX_CHUNK_LINE: usize = 4 << 10;

/// Headers that are for the proxy alone, or are written anew.
const DROPPED: [&str; 3] = ["host", "proxy-connection", "proxy-authorization"];

#[derive(Debug, PartialEq)]
pub struct Head {
    method: String,
    /// The host and port in the request line, if it has them.
    authority: Option<String>,
    path: String,
    version: u8,
    headers: Vec<(String, Vec<u8>)>,
    /// How many bytes it was read from.
    pub length: usize,
}

/// An answer of the proxy's own: a status, and one line of plain text.
#[derive(Debug, PartialEq)]
pub struct Rejection(pub u16, pub String);

impl Rejection {
    /// The text is also the reason phrase, which is all that most clients show of a failed `CONNECT`.
    pub fn response(&self) -> String {
        let Self(status, why) = self;
        let name = "sandboxer: ";
        let length = name.len() + why.len() + 1;
        format!(
            "HTTP/1.1 {status} {name}{why}\r\nContent-Type: text/plain\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n{name}{why}\n"
        )
    }
}

pub fn malformed(why: &str) -> Rejection {
    Rejection(400, why.into())
}

impl Head {
    /// Parses the head at the start of `bytes`. `None` if it is not yet complete.
    pub fn parse(bytes: &[u8]) -> Result<Option<Self>, Rejection> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        let length = match request.parse(&bytes[..bytes.len().min(MAX_HEAD)]) {
            Ok(httparse::Status::Complete(length)) => length,
            Ok(httparse::Status::Partial) if bytes.len() < MAX_HEAD => return Ok(None),
            Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => {
                let limit = format!("{MAX_HEAD} bytes and {MAX_HEADERS} headers");
                return Err(Rejection(431, format!("a request's head may have {limit}")));
            }
            Err(_) => return Err(malformed("this is an HTTP proxy, and that was no HTTP request")),
        };
        let method = request.method.unwrap_or_default();
        let (authority, path) = split_target(method, request.path.unwrap_or_default())?;
        // Java offers HTTP/2 in each request. That could name any server unseen, and the offer may be declined.
        let is_kept = |header: &&httparse::Header| {
            !header.name.eq_ignore_ascii_case("upgrade") || header.value != b"h2c"
        };
        let headers = request
            .headers
            .iter()
            .filter(is_kept)
            .map(|header| (header.name.into(), header.value.into()));
        Ok(Some(Self {
            method: method.into(),
            authority: authority.map(Into::into),
            path,
            version: request.version.unwrap_or(1),
            headers: headers.collect(),
            length,
        }))
    }

    pub fn is_connect(&self) -> bool {
        self.method == "CONNECT"
    }

    /// Whether it asks to leave HTTP, as a WebSocket does.
    pub fn is_upgrade(&self) -> bool {
        self.values("upgrade").next().is_some()
    }

    /// Whether its answer would repeat its headers.
    pub fn is_trace(&self) -> bool {
        self.method.eq_ignore_ascii_case("TRACE")
    }

    /// Whether its request line names the server, as one to a proxy does.
    pub fn is_absolute(&self) -> bool {
        self.authority.is_some()
    }

    /// The servers that it names: first in its request line, and then as its `Host`.
    pub fn destinations(&self) -> impl Iterator<Item = Result<Destination, Rejection>> {
        let authorities = self.authority.iter().map(String::as_bytes).chain(self.values("host"));
        let port = (!self.is_connect()).then_some(80);
        authorities.map(move |authority| {
            let parsed = str::from_utf8(authority).ok().and_then(|it| Destination::parse(it, port));
            parsed.ok_or_else(|| malformed("the host or the port is malformed"))
        })
    }

    pub fn body(&self) -> Result<Body, Rejection> {
        let lengths: Vec<_> = self.values("content-length").collect();
        let encodings: Vec<_> = self.values("transfer-encoding").collect();
        let body = match (&lengths[..], &encodings[..]) {
            ([], []) => Some(Body::Length(0)),
            ([digits], []) if digits.iter().all(u8::is_ascii_digit) => {
                str::from_utf8(digits).ok().and_then(|it| it.parse().ok()).map(Body::Length)
            }
            ([], [name]) if name.eq_ignore_ascii_case(b"chunked") && self.version == 1 => {
                Some(Body::Line(Line::Size, Vec::new()))
            }
            _ => None,
        };
        body.ok_or_else(|| malformed("the length of the body is unclear"))
    }

    /// Makes this the last request of its connection.
    pub fn ask_to_close(&mut self) {
        self.headers.retain(|(name, _)| !name.eq_ignore_ascii_case("connection"));
        self.headers.push(("Connection".into(), "close".into()));
    }

    /// The head as the server gets it, which names the `destination` that was judged and no other.
    pub fn for_server(&self, destination: &Destination) -> Vec<u8> {
        self.rewrite("", destination, None)
    }

    /// The same, as another proxy gets it.
    pub fn for_proxy(&self, destination: &Destination, authorization: Option<&str>) -> Vec<u8> {
        self.rewrite(&format!("http://{}", authority(destination)), destination, authorization)
    }

    fn rewrite(&self, origin: &str, to: &Destination, authorization: Option<&str>) -> Vec<u8> {
        let Self { method, path, version, .. } = self;
        let mut head =
            format!("{method} {origin}{path} HTTP/1.{version}\r\nHost: {}\r\n", authority(to));
        if let Some(value) = authorization {
            head += &format!("Proxy-Authorization: {value}\r\n");
        }
        let mut head = head.into_bytes();
        for (name, value) in &self.headers {
            if !DROPPED.iter().any(|dropped| name.eq_ignore_ascii_case(dropped)) {
                head.extend([name.as_bytes(), b": ", value, b"\r\n"].concat());
            }
        }
        head.extend(b"\r\n");
        head
    }

    fn values(&self, wanted: &'static str) -> impl Iterator<Item = &[u8]> {
        let named = self.headers.iter().filter(move |(name, _)| name.eq_ignore_ascii_case(wanted));
        named.map(|(_, value)| &value[..])
    }
}

fn authority(destination: &Destination) -> String {
    if destination.port == 80 { destination.host.to_string() } else { destination.to_string() }
}

/// The authority and the path of a request's target.
fn split_target<'a>(method: &str, target: &'a str) -> Result<(Option<&'a str>, String), Rejection> {
    if method == "CONNECT" {
        return Ok((Some(target), String::new()));
    } else if target.starts_with('/') {
        return Ok((None, target.into()));
    } else if target == "*" {
        return Ok((None, "/".into()));
    }
    let url =
        target.split_at_checked(7).filter(|(scheme, _)| scheme.eq_ignore_ascii_case("http://"));
    let (_, rest) = url.ok_or_else(|| malformed("ask for a whole http:// URL, or use CONNECT"))?;
    let (authority, path) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
    let slash = if path.starts_with('/') { "" } else { "/" };
    Ok((Some(authority), format!("{slash}{path}")))
}

/// What is left of a request's body.
#[derive(Debug, PartialEq)]
pub enum Body {
    Length(u64),
    Chunk(u64),
    /// A line between chunks, as far as it has come.
    Line(Line, Vec<u8>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Line {
    Size,
    EndOfChunk,
    Trailer,
}

impl Body {
    pub fn is_done(&self) -> bool {
        *self == Self::Length(0)
    }

    /// Says how many of `bytes`, from their start, belong to the body.
    pub fn take(&mut self, bytes: &[u8]) -> Result<usize, Rejection> {
        let mut rest = bytes;
        while !rest.is_empty() && !self.is_done() {
            match self {
                Self::Length(left) | Self::Chunk(left) => {
                    let length = (*left).min(rest.len() as u64);
                    *left -= length;
                    rest = &rest[length as usize..];
                    if *self == Self::Chunk(0) {
                        *self = Self::Line(Line::EndOfChunk, Vec::new());
                    }
                }
                Self::Line(kind, line) => {
                    line.push(rest[0]);
                    rest = &rest[1..];
                    if line.ends_with(b"\n") || line.len() > MAX_CHUNK_LINE {
                        *self =
                            kind.after(line).ok_or_else(|| malformed("a chunk is malformed"))?;
                    }
                }
            }
        }
        Ok(bytes.len() - rest.len())
    }
}

impl Line {
    /// What follows a whole `line` of this kind.
    fn after(self, line: &[u8]) -> Option<Body> {
        let text = line.strip_suffix(b"\r\n").filter(|text| !text.contains(&b'\r'))?;
        match (self, text) {
            (Self::Size, [first, ..]) if first.is_ascii_hexdigit() => {
                match httparse::parse_chunk_size(line).ok()? {
                    httparse::Status::Complete((_, 0)) => {
                        Some(Body::Line(Self::Trailer, Vec::new()))
                    }
                    httparse::Status::Complete((_, size)) => Some(Body::Chunk(size)),
                    httparse::Status::Partial => None,
                }
            }
            (Self::EndOfChunk, []) => Some(Body::Line(Self::Size, Vec::new())),
            (Self::Trailer, []) => Some(Body::Length(0)),
            (Self::Trailer, _) => Some(Body::Line(Self::Trailer, Vec::new())),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn head(text: &str) -> Result<Head, Rejection> {
        Head::parse(text.as_bytes()).map(Option::unwrap)
    }

    #[test]
    fn the_server_hears_the_name_that_was_checked() {
        let request = "POST HTTP://a.org:81?q HTTP/1.1\r\nhOst: b.org\r\nProxy-Authorization: x\r\nA: b\r\n\r\nbody";
        let parsed = head(request).unwrap();
        let destination = parsed.destinations().next().unwrap().unwrap();
        assert_eq!(&request[parsed.length..], "body");
        assert_eq!(
            parsed.for_server(&destination),
            b"POST /?q HTTP/1.1\r\nHost: a.org:81\r\nA: b\r\n\r\n"
        );
        assert!((0..parsed.length).all(|cut| Head::parse(&request.as_bytes()[..cut]) == Ok(None)));
    }

    #[test]
    fn what_is_not_plainly_a_request_is_refused() {
        let status = |request: &str| {
            let parsed = head(request);
            parsed.and_then(|it| it.destinations().next().unwrap().and(it.body())).unwrap_err().0
        };
        let lines = "GET https://a.org/|GET http://a.org@b.org/|GET http://a.org\\@b/|GET http://a.org#b|\
            CONNECT a.org|\x16\x03";
        for line in lines.split('|') {
            assert_eq!(status(&format!("{line} HTTP/1.1\r\n\r\n")), 400, "{line}");
        }
        for headers in [
            "Content-Length: 1\r\nContent-Length: 1",
            "Content-Length: +1",
            "Content-Length: 1\r\nTransfer-Encoding: chunked",
            "Transfer-Encoding: chunked, identity",
        ] {
            assert_eq!(status(&format!("PUT http://a.org/ HTTP/1.1\r\n{headers}\r\n\r\n")), 400);
        }
        assert_eq!(status(&format!("GET http://a.org/{}", "a".repeat(MAX_HEAD))), 431);
        let headers = "A: b\r\n".repeat(101);
        assert_eq!(status(&format!("GET http://a.org/ HTTP/1.1\r\n{headers}\r\n")), 431);
    }

    #[test]
    fn a_chunked_body_ends_where_it_says() {
        let chunked = || Body::Line(Line::Size, Vec::new());
        let bytes = b"4;x=y\r\n0\r\n\r\r\n0\r\nA: b\r\n\r\nGET";
        for cut in 0..bytes.len() - 3 {
            let mut body = chunked();
            let taken = body.take(&bytes[..cut]).unwrap() + body.take(&bytes[cut..]).unwrap();
            assert!(body.is_done() && &bytes[taken..] == b"GET");
        }
        for bytes in ["1\na", "\r\n", "1\r\nab\r\n", "0\r\n\n", "fffffffffffffffff\r\n"] {
            assert!(chunked().take(bytes.as_bytes()).is_err(), "{bytes:?}");
        }
    }
}
