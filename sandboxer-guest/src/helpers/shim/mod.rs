//! The shim: what stands on this machine for a guest that another program runs.
//!
//! It holds the one connection to that guest, and serves any number of callers on the sandbox's
//! socket, so that none of them pays for the engine's own `exec`. It also ends the sandbox when the
//! creator exits, which a guest elsewhere cannot see, and at the expiry, for which it does not
//! depend on the guest.

mod attach;
mod exchanges;
mod link;

use std::cell::Cell;
use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use exchanges::Exchanges;
use link::Link;
use tokio::sync::SetOnce;
use tokio::task::spawn_local;

use crate::error::{Context, Fault};
use crate::plan::launch::{DISCONNECTED, ShimPlan};
use crate::role::connections::{self, readable};
use crate::role::endpoints::Endpoints;
use crate::role::timer::{Timer, UNCLAIMED};
use crate::role::{block_on, finish};
use crate::sys;
use crate::wire::{Ending, Item, Message, Request, Stream};

pub fn run(plan: &ShimPlan, env: &[(String, OsString)], endpoints: Endpoints) -> Result<(), Fault> {
    sys::block_all_signals(true);
    let _ = rustix::thread::set_name(c"sandboxer-shim");
    block_on(async {
        let shim = Rc::new(Shim::new(Link::open(plan, env).await?).context(|| "cannot start")?);
        let record_reason = |word: &str| {
            let exit_reason = endpoints.exit_reason.as_ref()?;
            rustix::fs::ftruncate(exit_reason, 0)
                .and_then(|()| rustix::io::pwrite(exit_reason, word.as_bytes(), 0))
                .ok()
        };
        let note =
            |is_disconnected| _ = record_reason(if is_disconnected { DISCONNECTED } else { "" });
        let watched = Rc::clone(&shim).watch(endpoints.creator, endpoints.listener, note).await;
        if let Ok(Some(ending)) = &watched {
            record_reason(ending.word());
        }
        shim.link.close(matches!(watched, Ok(None))).await;
        // Callers that wait for the end learn of it as this process exits.
        finish(watched.map(drop).context(|| "cannot keep the sandbox"))
    })?
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Unclaimed,
    Claimed,
    Ready { detached: bool },
}

struct Shim {
    link: Link,
    exchanges: Exchanges,
    stage: Cell<Stage>,
    expiry: Timer,
    asked_to_end: SetOnce<Ending>,
}

impl Shim {
    fn new(link: Link) -> io::Result<Self> {
        let exchanges = Exchanges::default();
        let stage = Cell::new(Stage::Unclaimed);
        let expiry = Timer::new()?;
        expiry.once_in(UNCLAIMED)?;
        Ok(Self { link, exchanges, stage, expiry, asked_to_end: SetOnce::new() })
    }

    /// Serves callers until the sandbox is to end. `None` if the guest was lost for no known reason.
    async fn watch(
        self: Rc<Self>,
        creator: Option<OwnedFd>,
        listener: Option<std::os::unix::net::UnixListener>,
        note: impl Fn(bool),
    ) -> io::Result<Option<Ending>> {
        let this = Rc::clone(&self);
        let answer = move |request, stream| this.answer(request, stream);
        let peer = creator.as_ref().map(OwnedFd::try_clone).transpose()?;
        let first = connections::take_stdio(creator.is_some(), Some(&[]))?
            .map(|first| spawn_local(first.serve(peer, answer.clone())));
        let is_alone = listener.is_none();
        spawn_local(connections::accept(listener, answer));

        let is_ready = || matches!(self.stage.get(), Stage::Ready { .. });
        let orphaned = async {
            readable(creator?).await.ok()?;
            (self.stage.get() != Stage::Ready { detached: true }).then_some(())
        };
        let abandoned = async { first?.await.ok().filter(|()| is_alone || !is_ready()) };
        Ok(Some(tokio::select! {
            biased;
            _ = readable(self.expiry.0.try_clone()?) => Ending::Expired,
            Some(()) = orphaned => Ending::CreatorExited,
            _ = readable(sys::signal_fd(libc::SIGTERM)?) => Ending::Stopped,
            ending = self.asked_to_end.wait() => *ending,
            Some(()) = abandoned => Ending::Abandoned,
            () = self.link.ended(note) => match () {
                () if self.expiry.fired() => Ending::Expired,
                () if is_ready() => return Ok(None),
                () => Ending::Abandoned,
            },
        }))
    }

    fn answer(self: &Rc<Self>, request: Result<Request, Fault>, caller: Stream) {
        // The shim's timer starts before the guest's, so a guest's expiry is never taken for a crash.
        let expire_in = |ttl| drop(self.expiry.once_in(ttl));
        match &request {
            Ok(Request::Stop) => {
                let _ = self.asked_to_end.set(Ending::Stopped);
                // The stream is to close only with this process, when the sandbox has really ended.
                return std::mem::forget(caller);
            }
            Ok(Request::Claim(claim)) if self.stage.get() == Stage::Unclaimed => {
                self.stage.set(Stage::Claimed);
                expire_in(claim.deadline);
            }
            Ok(Request::SetTtl(ttl)) => expire_in(*ttl),
            _ => {}
        }
        let this = Rc::clone(self);
        let observe = move |item: &Item| {
            if let Item::Message(Message::Ready { ttl, detached }) = item {
                this.stage.set(Stage::Ready { detached: *detached });
                let _ = this.expiry.once_in(*ttl);
            }
        };
        if let Some(guest) = self.link.current() {
            return self.exchanges.forward(&guest, request, caller, observe);
        }
        let this = Rc::clone(self);
        spawn_local(async move {
            match this.link.reconnect().await {
                // The caller has left, and would not see what its request did.
                Ok(_) if caller.is_closed() => {}
                Ok(guest) => this.exchanges.forward(&guest, request, caller, observe),
                Err(fault) => drop(caller.send(&Message::Failed(fault)).await),
            }
        });
    }
}
