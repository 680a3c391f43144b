//! Any bytes after a greeting, to each end of a connection. Both must come to an end.
#![no_main]

use std::io::Cursor;

use sandboxer_guest::wire::{Client, Item, MAX_CHUNK, Request, Server, Stream, VERSION};

async fn drain(stream: Stream) {
    while let Ok(item) = stream.recv().await {
        if let Item::Data(bytes) | Item::Stderr(bytes) = item {
            assert!((1..=MAX_CHUNK).contains(&bytes.len()));
        }
    }
}

libfuzzer_sys::fuzz_target!(|frames: &[u8]| {
    let said = || Cursor::new([&b"\xffsandboxer"[..], &VERSION.to_be_bytes(), frames].concat());
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
        let host = Client::connect(said(), tokio::io::sink()).await.unwrap();
        let mut streams = Vec::from([(); 2].map(|()| host.open(&Request::Probe).unwrap()));
        Server::serve(said(), tokio::io::sink(), |_, stream| streams.push(stream)).await.unwrap();
        for stream in streams {
            drain(stream).await;
        }
    });
});
