//! The ports on the sandbox's loopback whose connections go to the host.

use std::future::poll_fn;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::task::Poll;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use crate::error::{Context, Fault};
use crate::wire::{Message, Stream, tunnel};

pub struct Ports {
    listeners: Vec<(u16, TcpListener)>,
    /// Bounds the connections. The gateway does too, but frees a place
    /// before the workload's socket is closed.
    room: Semaphore,
    /// The listener to try first, so that one busy port keeps no other waiting.
    turn: std::cell::Cell<usize>,
}

impl Ports {
    pub async fn open(ports: &[u16]) -> Result<Self, Fault> {
        let mut listeners = Vec::new();
        for &port in ports {
            let bind = |address: IpAddr| TcpListener::bind((address, port));
            let listener = bind(Ipv4Addr::LOCALHOST.into()).await;
            let listener = listener.context(|| format!("cannot listen on port {port} inside"))?;
            listeners.push((port, listener));
            // Not every sandbox has IPv6.
            if let Ok(listener) = bind(Ipv6Addr::LOCALHOST.into()).await {
                listeners.push((port, listener));
            }
        }
        Ok(Self { listeners, room: Semaphore::new(tunnel::MAX_CONNECTIONS), turn: 0.into() })
    }

    /// Joins the next connection to `stream`.
    pub async fn accept(&self, stream: &Stream) -> Result<(), Fault> {
        let _place = self.room.acquire().await;
        loop {
            let next = poll_fn(|cx| {
                let mut in_turn =
                    self.listeners.iter().cycle().skip(self.turn.get()).take(self.listeners.len());
                let ready = in_turn.find_map(|(port, listener)| match listener.poll_accept(cx) {
                    Poll::Ready(accepted) => Some((*port, accepted)),
                    Poll::Pending => None,
                });
                ready.map_or(Poll::Pending, Poll::Ready)
            });
            let (port, accepted) = tokio::select! {
                next = next => next,
                why = stream.closed() => return Err(why),
            };
            self.turn.set((self.turn.get() + 1) % self.listeners.len());
            if let Ok((socket, _)) = accepted {
                stream.send(&Message::Accepted(port)).await?;
                return tunnel::join(stream, socket).await;
            }
            // Out of descriptors: it waits in the backlog until one is free.
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }
}
