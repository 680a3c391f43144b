//! The guest's state, and the answer to each request.

use std::cell::OnceCell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use tokio::task::spawn_blocking;

use super::exec::Commands;
use super::files;
use super::reaper::Reaper;
use super::watchdog::Watchdog;
use crate::wire::{Claim, Context, Ending, Fault, FaultKind, Item, Message, Request, Stream};

pub struct Guest {
    pub watchdog: Arc<Watchdog>,
    reaper: Rc<Reaper>,
    /// Set by the claim.
    commands: OnceCell<Commands>,
}

impl Guest {
    pub fn new(watchdog: Arc<Watchdog>) -> io::Result<Self> {
        Ok(Self {
            reaper: Reaper::start(Arc::clone(&watchdog))?,
            watchdog,
            commands: OnceCell::new(),
        })
    }

    pub fn is_claimed(&self) -> bool {
        self.commands.get().is_some()
    }

    pub async fn answer(self: Rc<Self>, request: Result<Request, Fault>, stream: Stream) {
        let stream = Arc::new(stream);
        let answered = async { self.dispatch(request?, &stream).await };
        if let Err(fault) = answered.await {
            let _ = stream.send(&Message::Failed(fault)).await;
        }
    }

    async fn dispatch(&self, request: Request, stream: &Arc<Stream>) -> Result<(), Fault> {
        match (request, self.commands.get()) {
            (Request::Stop, _) => self.watchdog.end(Ending::Stopped),
            (Request::Claim(claim), None) => self.claim(claim, stream).await,
            (Request::Claim(_), Some(_)) => {
                Err(Fault::new(FaultKind::AlreadyExists, "the guest is already claimed"))
            }
            (_, None) => Err(Fault::new(FaultKind::Unclaimed, "the sandbox was restarted")),
            (Request::SetTtl(ttl), Some(_)) => {
                self.watchdog.expire_in(ttl)?;
                stream.send(&Message::Done).await
            }
            (Request::Exec(exec), Some(commands)) => commands.run(exec, stream).await,
            (Request::File(call), Some(commands)) => {
                let (path, stream) = (commands.workdir().join(call.path), Arc::clone(stream));
                let answer = spawn_blocking(move || files::answer(call.action, &path, &stream));
                answer.await.map_err(|error| Fault::new(FaultKind::Io, error.to_string()))?
            }
        }
    }

    async fn claim(&self, claim: Claim, stream: &Stream) -> Result<(), Fault> {
        self.watchdog.expire_in(claim.patience)?;
        let commands = Commands::new(&claim, Rc::clone(&self.reaper)).context(|| "cannot start")?;
        let _ = self.commands.set(commands);
        let ready = async {
            stream.send(&Message::Done).await?;
            let Item::Message(Message::Ready { ttl, detached }) = stream.recv().await? else {
                return Err(Stream::out_of_turn());
            };
            self.watchdog.expire_in(ttl)?;
            if detached {
                self.watchdog.detach();
            }
            stream.send(&Message::Done).await
        };
        ready.await.or_else(|_| self.watchdog.end(Ending::Abandoned))
    }
}
