//! A connection straight to a container's guest, past the shim and the engine's relays.
//!
//! The guest makes a pair of sockets, and we take one out of it with `pidfd_getfd`. That needs the right
//! to trace it, which root has, and so has the user whose rootless engine it runs in.

use std::os::unix::net::UnixStream;

use rustix::process::{PidfdGetfdFlags, pidfd_getfd};
use sandboxer_guest::wire::{Client, Item, Message, Request};

use super::Transport;
use crate::state::ProcessStamp;

/// Asks for the direct connection over `relayed`. `None` if it cannot be had.
pub(crate) async fn take(relayed: &Client, guest: &ProcessStamp) -> Option<Client> {
    let pidfd = guest.open().ok()?;
    let stream = relayed.open(&Request::Shortcut).ok()?;
    let Item::Message(Message::Descriptor(number)) = stream.recv().await.ok()? else { return None };
    let socket = UnixStream::from(pidfd_getfd(pidfd, number, PidfdGetfdFlags::empty()).ok()?);
    // The guest chose the descriptor, so this checks that it is a Unix socket.
    socket.local_addr().ok()?;
    socket.set_nonblocking(true).ok()?;
    stream.send(&Message::Done).await.ok()?;
    let transport = Transport::from(tokio::net::UnixStream::from_std(socket).ok()?).holding(stream);
    Client::connect(transport.reader, transport.writer).await.ok()
}
