//! The head of a request to the proxy.

use crate::plan::egress::Destination;

pub const MAX_HEAD: usize = 32 << 10;
const MAX_HEADERS: usize = 100;

/// Headers that are for the proxy alone, or are written anew.
const DROPPED: [&str; 5] =
    ["host", "connection", "keep-alive", "proxy-connection", "proxy-authorization"];

#[derive(Debug, PartialEq)]
pub struct Head {
    pub destination: Destination,
    /// The rewritten head for the server. `None` for a `CONNECT`.
    pub onward: Option<Vec<u8>>,
    pub length: usize,
}

/// An answer of the proxy's own: a status, and one line of plain text.
#[derive(Debug, PartialEq)]
pub struct Refusal(pub u16, pub String);

impl Refusal {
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

/// Parses the head at the start of `bytes`. `None` if it is not yet complete.
pub fn parse(bytes: &[u8]) -> Result<Option<Head>, Refusal> {
    let malformed = |why: &str| Refusal(400, why.into());
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let length = match request.parse(&bytes[..bytes.len().min(MAX_HEAD)]) {
        Ok(httparse::Status::Complete(length)) => length,
        Ok(httparse::Status::Partial) if bytes.len() < MAX_HEAD => return Ok(None),
        Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => {
            let limit = format!("{MAX_HEAD} bytes and {MAX_HEADERS} headers");
            return Err(Refusal(431, format!("a request's head may have {limit}")));
        }
        Err(_) => return Err(malformed("this is an HTTP proxy, and that was no HTTP request")),
    };
    let method = request.method.unwrap_or_default();
    let target = request.path.unwrap_or_default();
    let destination = |authority, port| {
        Destination::parse(authority, port)
            .ok_or_else(|| malformed("the host or the port is malformed"))
    };
    if method == "CONNECT" {
        return Ok(Some(Head { destination: destination(target, None)?, onward: None, length }));
    }

    let url =
        target.split_at_checked(7).filter(|(scheme, _)| scheme.eq_ignore_ascii_case("http://"));
    let (_, rest) = url.ok_or_else(|| malformed("ask for a whole http:// URL, or use CONNECT"))?;
    let (authority, path) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
    let destination = destination(authority, Some(80))?;
    let slash = if path.starts_with('/') { "" } else { "/" };
    let version = request.version.unwrap_or(1);
    // One request to a connection, since the next could be meant for another host.
    let mut onward = format!(
        "{method} {slash}{path} HTTP/1.{version}\r\nHost: {authority}\r\nConnection: close\r\n"
    )
    .into_bytes();
    for header in request.headers.iter() {
        if !DROPPED.iter().any(|name| header.name.eq_ignore_ascii_case(name)) {
            onward.extend([header.name.as_bytes(), b": ", header.value, b"\r\n"].concat());
        }
    }
    onward.extend(b"\r\n");
    Ok(Some(Head { destination, onward: Some(onward), length }))
}

#[test]
fn the_server_hears_the_name_that_was_checked() {
    let request = b"POST HTTP://a.org:81?q HTTP/1.1\r\nhOst: b.org\r\nProxy-Authorization: x\r\nA: b\r\n\r\nbody";
    let Head { destination, onward, length } = parse(request).unwrap().unwrap();
    assert_eq!((destination.to_string(), &request[length..]), ("a.org:81".into(), &b"body"[..]));
    assert_eq!(
        onward.unwrap(),
        b"POST /?q HTTP/1.1\r\nHost: a.org:81\r\nConnection: close\r\nA: b\r\n\r\n"
    );
    assert!((0..length).all(|cut| parse(&request[..cut]) == Ok(None)));
}

#[test]
fn what_is_not_plainly_a_request_is_refused() {
    let status = |request: &str| parse(request.as_bytes()).unwrap_err().0;
    for line in [
        "GET /",
        "GET https://a.org/",
        "GET http://a.org@b.org/",
        "GET http://a.org\\@b/",
        "GET http://a.org#b",
        "CONNECT a.org",
        "\x16\x03",
    ] {
        assert_eq!(status(&format!("{line} HTTP/1.1\r\n\r\n")), 400, "{line}");
    }
    assert_eq!(status(&format!("GET http://a.org/{}", "a".repeat(MAX_HEAD))), 431);
    let headers = "A: b\r\n".repeat(101);
    assert_eq!(status(&format!("GET http://a.org/ HTTP/1.1\r\n{headers}\r\n")), 431);
}
