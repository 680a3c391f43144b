//! The gateway's end of the ports that a sandbox has on its loopback: the HTTP proxy's, and `host_ports`.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::task::spawn_local;

use super::egress::Egress;
use super::proxy::{self, Via};
use crate::error::Fault;

use crate::wire::{Client, Item, Listen, Message, Request, Stream, tunnel};

pub struct Ports {
    pub guest: Client,
    egress: Rc<Egress>,
    host_ports: RefCell<Vec<u16>>,
    is_accepting: Cell<bool>,
}

impl Ports {
    pub fn new(guest: Client, egress: Rc<Egress>) -> Self {
        Self { guest, egress, host_ports: RefCell::default(), is_accepting: false.into() }
    }

    pub async fn open(self: &Rc<Self>, listen: Listen) -> Result<(), Fault> {
        self.host_ports.replace(listen.host_ports.clone());
        self.guest.open(&Request::Listen(listen))?.recv_done().await?;
        if !self.is_accepting.replace(true) {
            spawn_local(Rc::clone(self).accept());
        }
        Ok(())
    }

    async fn accept(self: Rc<Self>) -> Result<(), Fault> {
        let room = Arc::new(Semaphore::new(tunnel::MAX_CONNECTIONS));
        while let Ok(place) = Arc::clone(&room).acquire_owned().await {
            let stream = self.guest.open(&Request::Accept)?;
            let Ok(Item::Message(Message::Accepted(port))) = stream.recv().await else {
                // The way to another machine may be down for a while.
                tokio::time::sleep(Duration::from_secs(1)).await;
                continue;
            };
            let this = Rc::clone(&self);
            spawn_local(async move { (this.serve(port, &stream).await, place) });
        }
        Ok(())
    }

    async fn serve(&self, port: u16, stream: &Stream) -> Result<(), Fault> {
        if self.host_ports.borrow().contains(&port) {
            return tunnel::join(stream, tunnel::to_loopback(port).await?).await;
        }
        proxy::serve(&self.egress, stream, Via::Port(&self.guest)).await;
        Ok(())
    }
}
