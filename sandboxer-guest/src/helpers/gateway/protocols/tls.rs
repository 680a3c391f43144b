//! The server names in a TLS ClientHello (RFC 8446 and RFC 6066).

pub const HANDSHAKE: u8 = 22;
pub const CLIENT_HELLO: u8 = 1;
const SERVER_NAME: [u8; 2] = [0, 0];

#[derive(Debug, PartialEq)]
pub enum Hello {
    Incomplete,
    Malformed,
    /// A client sends one at most, but a server may read any of several.
    Names(Vec<Vec<u8>>),
}

/// Reads the start of a connection. The hello may be divided among any number of records.
pub fn read_hello(mut records: &[u8]) -> Hello {
    let mut messages = Vec::new();
    loop {
        match records.first() {
            Some(&HANDSHAKE) | None => {}
            Some(_) => return Hello::Malformed,
        }
        // A record has a type and a version before its length.
        let Some(fragment) = take(&mut records, 3).and_then(|_| vector(&mut records, 2)) else {
            return Hello::Incomplete;
        };
        messages.extend(fragment);
        if let [kind, rest @ ..] = &messages[..] {
            if *kind != CLIENT_HELLO {
                return Hello::Malformed;
            } else if let Some(hello) = vector(&mut &rest[..], 3) {
                return server_names(hello).map_or(Hello::Malformed, Hello::Names);
            }
        }
    }
}

fn server_names(mut hello: &[u8]) -> Option<Vec<Vec<u8>>> {
    // The version and the random bytes; then the session, the ciphers and the compression methods.
    take(&mut hello, 2 + 32)?;
    for length_bytes in [1, 2, 1] {
        vector(&mut hello, length_bytes)?;
    }
    let mut extensions = if hello.is_empty() { hello } else { vector(&mut hello, 2)? };
    let mut names = Vec::new();
    while !extensions.is_empty() {
        let kind = take(&mut extensions, 2)?;
        let mut data = vector(&mut extensions, 2)?;
        if kind == SERVER_NAME {
            let mut list = vector(&mut data, 2)?;
            while take(&mut list, 1).is_some() {
                names.push(vector(&mut list, 2)?.into());
            }
        }
    }
    hello.is_empty().then_some(names)
}

fn take<'a>(bytes: &mut &'a [u8], length: usize) -> Option<&'a [u8]> {
    bytes.split_off(..length)
}

/// Takes bytes that follow their own length.
fn vector<'a>(bytes: &mut &'a [u8], length_bytes: usize) -> Option<&'a [u8]> {
    let digits = take(bytes, length_bytes)?;
    take(bytes, digits.iter().fold(0, |length, digit| length << 8 | usize::from(*digit)))
}
