//! Keeping an upstream proxy's login out of what it sends back. Squid's error pages, for one, quote each header
//! of the request.

/// How much of the login's Base64 gives it away. That is seldom more than the user's name.
const TELLTALE: usize = 8;

pub struct LoginWatch {
    start: Vec<u8>,
    /// The end of what came before, since a read may end within the login.
    tail: Vec<u8>,
}

impl LoginWatch {
    /// `authorization` is the value of the header.
    pub fn new(authorization: &str) -> Self {
        let encoded = authorization.rsplit(' ').next().unwrap_or_default().bytes();
        // A page may escape the other characters.
        let start = encoded.take_while(u8::is_ascii_alphanumeric).take(TELLTALE).collect();
        Self { start, tail: Vec::new() }
    }

    /// Whether the login begins in these next `bytes`.
    pub fn sees(&mut self, bytes: &[u8]) -> bool {
        self.tail.extend(bytes);
        let is_seen = memchr::memmem::find(&self.tail, &self.start).is_some();
        self.tail.drain(..self.tail.len().saturating_sub(TELLTALE));
        is_seen
    }
}

#[test]
fn a_quoted_login_is_seen_wherever_the_page_is_divided() {
    let page = b"<a href=\"mailto:root?body=Proxy-Authorization%3A%20Basic%20YW5uOnBAc3M%3D\">";
    for cut in 0..page.len() {
        let mut watch = LoginWatch::new("Basic YW5uOnBAc3M=");
        assert!(!watch.sees(b"Basic facts"));
        assert!(watch.sees(&page[..cut]) || watch.sees(&page[cut..]));
    }
}
