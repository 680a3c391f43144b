//! How many commands run at once. It is decided here, so it holds across every host process.

use std::cell::RefCell;
use std::sync::Arc;

use tokio::sync::{Semaphore, SemaphorePermit};

use crate::error::{Fault, FaultKind};
use crate::init::processes::pause::{Gate, Pass};
use crate::wire::{Message, Stream};

pub struct Slots {
    free: Semaphore,
    total: u32,
    wait: bool,
    holders: RefCell<Vec<Arc<Stream>>>,
}

/// The right to run a command, until dropped.
pub struct Slot<'a> {
    slots: &'a Slots,
    holder: &'a Arc<Stream>,
    _permit: SemaphorePermit<'a>,
}

impl Slots {
    pub fn new(total: u32, wait: bool) -> Self {
        Self { free: Semaphore::new(total as usize), total, wait, holders: RefCell::default() }
    }

    /// Takes a slot, and a pass through `gate` for the start. `None` if the host gave up meanwhile.
    pub async fn take<'a>(
        &'a self,
        gate: &'a Gate,
        stream: &'a Arc<Stream>,
    ) -> Result<Option<(Slot<'a>, Pass<'a>)>, Fault> {
        // A caller that has cancelled one command and sends the next is not asking for two.
        let may_wait =
            || self.wait || self.holders.borrow().iter().any(|holder| holder.is_unwanted());
        let (permit, pass) = match (self.free.try_acquire().ok(), gate.try_read()) {
            (Some(permit), Some(pass)) => (permit, pass),
            (None, _) if !may_wait() => return Err(self.busy()),
            (permit, pass) => {
                drop(pass);
                stream.send(&Message::Queued).await?;
                let both = async {
                    let permit = match permit {
                        Some(permit) => permit,
                        None => self.free.acquire().await.map_err(|_| self.busy())?,
                    };
                    Ok::<_, Fault>((permit, gate.read().await))
                };
                let both = tokio::select! {
                    biased;
                    () = stream.unwanted() => return Ok(None),
                    both = both => both?,
                };
                stream.send(&Message::Started).await?;
                both
            }
        };
        self.holders.borrow_mut().push(Arc::clone(stream));
        Ok(Some((Slot { slots: self, holder: stream, _permit: permit }, pass)))
    }

    fn busy(&self) -> Fault {
        let message = match self.total {
            1 => "the sandbox is already running a command".to_owned(),
            total => format!("the sandbox is already running {total} commands"),
        };
        Fault::new(FaultKind::Busy, message)
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        self.slots.holders.borrow_mut().retain(|holder| !Arc::ptr_eq(holder, self.holder));
    }
}
