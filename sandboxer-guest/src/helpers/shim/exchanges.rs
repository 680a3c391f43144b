//! Joining each caller's stream to one of the guest's.
//!
//! Each side has its own window, so a caller that stops reading holds up no other, and a guest that
//! floods fills no more than that.

use std::cell::{Cell, RefCell};
use std::future::pending;
use std::pin::pin;
use std::rc::{Rc, Weak};
use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::timeout;

use crate::error::Fault;
use crate::wire::{Client, Item, Message, Request, Stream};

const DRAIN_LIMIT: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Exchanges(RefCell<Vec<Weak<Exchange>>>);

struct Exchange {
    caller: Stream,
    guest: Stream,
    /// A caller that leaves a tunnel cancels nothing: what it has sent is still to be delivered.
    is_tunnel: bool,
}

impl Exchanges {
    /// `observe` is shown what the caller sends.
    pub fn forward(
        &self,
        guest: &Client,
        request: Result<Request, Fault>,
        caller: Stream,
        observe: impl Fn(&Item) + 'static,
    ) {
        // A cancel must reach the guest before the next request does, or its slot would look taken.
        let mut live = self.0.borrow_mut();
        live.retain(|exchange| exchange.upgrade().inspect(|it| it.forward_cancel()).is_some());

        let is_tunnel = matches!(request, Ok(Request::Accept | Request::Connect(_)))
            || matches!(&request, Ok(Request::As(_, inner)) if matches!(**inner, Request::Connect(_)));
        match request.and_then(|request| guest.open(&request)) {
            Ok(guest) => {
                let exchange = Rc::new(Exchange { caller, guest, is_tunnel });
                live.push(Rc::downgrade(&exchange));
                spawn_local(async move { exchange.run(observe).await });
            }
            Err(fault) => {
                drop(spawn_local(async move { caller.send(&Message::Failed(fault)).await }))
            }
        }
    }
}

impl Exchange {
    fn forward_cancel(&self) {
        if self.is_tunnel {
            return;
        }
        if self.caller.is_closed() {
            self.guest.close();
        } else if self.caller.is_unwanted() {
            self.guest.interrupt();
        }
    }

    /// It is over when the caller leaves, or has been given all that the guest sent.
    async fn run(&self, observe: impl Fn(&Item)) {
        let Self { caller, guest, is_tunnel } = self;
        let is_drained = Cell::new(false);
        let mut inward = pin!(async {
            while let Ok(item) = caller.recv().await {
                observe(&item);
                if guest.send_item(item).await.is_err() {
                    break;
                }
            }
            is_drained.set(true);
        });
        let cancel = async {
            caller.unwanted().await;
            self.forward_cancel();
        };
        let outward = async {
            loop {
                match guest.recv().await {
                    Ok(item) => caller.send_item(item).await?,
                    Err(fault) => return caller.send(&Message::Failed(fault)).await,
                }
            }
        };
        tokio::select! {
            biased;
            _ = caller.closed() => {}
            _ = outward => {}
            () = async { tokio::join!(inward.as_mut(), cancel, pending::<()>()).0 } => {}
        }
        if *is_tunnel && caller.is_closed() && !is_drained.get() {
            let _ = timeout(DRAIN_LIMIT, inward).await;
        }
    }
}
