//! The head of a request to the proxy. What is passed on must name the host that was judged, once.
#![no_main]

use sandboxer_guest::plan::egress;

#[path = "../sandboxer-guest/src/helpers/gateway/http.rs"]
mod http;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let head = match http::parse(bytes) {
        Ok(Some(head)) => head,
        Ok(None) => return assert!(bytes.len() < http::MAX_HEAD),
        Err(refusal) => return assert_eq!(refusal.response().matches("\r\n").count(), 5),
    };
    assert!(head.length <= bytes.len());
    let shown = head.destination.to_string();
    assert_eq!(egress::Destination::parse(&shown, None).as_ref(), Some(&head.destination));

    let Some(onward) = head.onward else { return };
    let mut headers = [httparse::EMPTY_HEADER; 128];
    let mut request = httparse::Request::new(&mut headers);
    assert_eq!(request.parse(&onward), Ok(httparse::Status::Complete(onward.len())));
    let hosts = request.headers.iter().filter(|header| header.name.eq_ignore_ascii_case("host"));
    let named = |header: &httparse::Header| {
        egress::Destination::parse(str::from_utf8(header.value).unwrap(), Some(80)).unwrap()
    };
    assert_eq!(hosts.map(named).collect::<Vec<_>>(), [head.destination]);
});
