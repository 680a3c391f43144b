use std::time::Duration;

use bytes::Bytes;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tokio::io::{AsyncWriteExt, DuplexStream, duplex, split};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::frame::{Frame, Kind};
use super::stream::WINDOW;
use super::*;

fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(future)
}

fn frames() -> impl Strategy<Value = Vec<Frame>> {
    let frame = (0..Kind::ALL.len(), any::<u32>(), prop::collection::vec(any::<u8>(), 4..300));
    let frame = frame.prop_map(|(kind, stream, mut payload)| {
        let kind = Kind::ALL[kind];
        while !kind.allows(payload.len()) {
            payload.pop();
        }
        Frame { kind, stream, payload: payload.into() }
    });
    prop::collection::vec(frame, 1..8)
}

fn encode(frames: &[Frame]) -> Vec<u8> {
    let mut bytes = Vec::new();
    block_on(Frame::write_all(&mut bytes, frames.iter().map(|frame| (frame, 0)))).unwrap();
    bytes
}

/// Decodes `bytes` as they trickle in, at most `step` at a time.
fn decode(bytes: &[u8], step: usize) -> Vec<Frame> {
    let (mut near, mut far) = duplex(step);
    let write = async move { near.write_all(bytes).await };
    let read = async move {
        let mut frames = Vec::new();
        while let Ok(frame) = Frame::read(&mut far).await {
            frames.push(frame);
        }
        frames
    };
    block_on(async { tokio::join!(write, read).1 })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn frames_survive_any_fragmentation(frames in frames(), step in 1..64usize) {
        prop_assert_eq!(decode(&encode(&frames), step), frames);
    }

    #[test]
    fn a_cut_yields_only_whole_frames(frames in frames(), cut: prop::sample::Index) {
        let bytes = encode(&frames);
        let decoded = decode(&bytes[..cut.index(bytes.len())], 64);
        prop_assert!(decoded.len() < frames.len() && frames.starts_with(&decoded));
    }

    #[test]
    fn damage_yields_only_what_the_bytes_say(frames in frames(), at: prop::sample::Index, byte: u8) {
        let mut bytes = encode(&frames);
        *at.get_mut(&mut bytes) = byte;
        let decoded = decode(&bytes, 64);
        prop_assert!(decoded.iter().all(|frame| frame.kind.allows(frame.payload.len())));
        prop_assert!(bytes.starts_with(&encode(&decoded)));
    }
}

#[tokio::test]
async fn an_oversized_frame_is_refused_from_its_header() {
    let fault = Frame::read(&mut &[3, 0, 0, 0, 0, 0xff, 0xff, 0xff, 0xff][..]).await.unwrap_err();
    assert_eq!(fault.message, "bad frame: kind 3, 4294967295 bytes");
}

#[tokio::test]
async fn the_greeting_is_found_after_a_banner_and_carries_the_version() {
    let greeted = [&b"Welcome!\n\xff\xffsandboxer"[..], &VERSION.to_be_bytes()].concat();
    greeting::expect(&mut &greeted[..]).await.unwrap();
    let fault = greeting::expect(&mut &b"\xffsandboxer\0\x09"[..]).await.unwrap_err();
    assert!(fault.message.contains("version 9"), "{fault}");
    assert!(greeting::expect(&mut tokio::io::repeat(b'x')).await.is_err());
}

async fn client_of(transport: DuplexStream) -> Client {
    let (reader, writer) = split(transport);
    Client::connect(reader, writer).await.unwrap()
}

async fn connected() -> (Client, mpsc::UnboundedReceiver<Stream>) {
    let (near, far) = duplex(4096);
    let (accepted, streams) = mpsc::unbounded_channel();
    let (reader, writer) = split(far);
    tokio::spawn(Server::serve(reader, writer, move |_, stream| drop(accepted.send(stream))));
    (client_of(near).await, streams)
}

#[tokio::test]
async fn an_unread_stream_holds_up_only_itself() {
    let (client, mut accepted) = connected().await;
    let (slow, quick) =
        (client.open(&Request::Stop).unwrap(), client.open(&Request::Stop).unwrap());
    let (slow_far, quick_far) = (accepted.recv().await.unwrap(), accepted.recv().await.unwrap());

    let mut flood = tokio::spawn(async move {
        slow_far.send_data(vec![7; 3 * WINDOW].into()).await.unwrap();
        slow_far.send(&Message::Done).await.unwrap();
    });
    assert!(timeout(Duration::from_millis(100), &mut flood).await.is_err());
    quick_far.send(&Message::Done).await.unwrap();
    quick.recv_done().await.unwrap();

    let mut total = 0;
    while let Some(data) = slow.recv_data().await.unwrap() {
        total += data.len();
    }
    assert_eq!(total, 3 * WINDOW);
}

#[tokio::test]
async fn an_interrupt_passes_a_full_window() {
    let (client, mut accepted) = connected().await;
    let stream = client.open(&Request::Stop).unwrap();
    let far = accepted.recv().await.unwrap();
    let flood = stream.send_data(vec![0; 2 * WINDOW].into());
    assert!(timeout(Duration::from_millis(100), flood).await.is_err());
    assert!(!far.is_unwanted());
    stream.interrupt();
    timeout(Duration::from_secs(10), far.unwanted()).await.unwrap();
}

#[tokio::test]
async fn a_guest_that_breaks_the_rules_loses_the_connection() {
    let frame = |kind, payload: Vec<u8>| Frame { kind, stream: 0, payload: Bytes::from(payload) };
    for (lie, times, cause) in [
        (frame(Kind::Data, vec![0; MAX_CHUNK]), 5, "overran its window"),
        (frame(Kind::Data, vec![]), WINDOW / 32, "overran its window"),
        (frame(Kind::Credit, vec![0, 0, 0, 1]), 1, "credited unsent bytes"),
        (frame(Kind::Open, vec![]), 1, "opened a stream"),
    ] {
        let (near, mut far) = duplex(4 * WINDOW);
        greeting::send(&mut far).await.unwrap();
        let client = client_of(near).await;
        let stream = client.open(&Request::Stop).unwrap();
        Frame::write_all(&mut far, std::iter::repeat_n((&lie, 0), times)).await.unwrap();
        let fault = timeout(Duration::from_secs(10), stream.closed()).await.unwrap();
        assert!(fault.message.contains(cause), "{fault}");
        assert!(client.is_closed());
    }
}
