//! How many commands run at once. It is decided here, so it holds across every host process.

use std::cell::RefCell;
use std::sync::Arc;

use tokio::sync::{Semaphore, SemaphorePermit};

use crate::wire::{Fault, FaultKind, Message, Stream};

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

    /// `None` if the host gave up while it waited.
    pub async fn take<'a>(&'a self, stream: &'a Arc<Stream>) -> Result<Option<Slot<'a>>, Fault> {
        let permit = match self.free.try_acquire() {
            Ok(permit) => permit,
            // A caller that has cancelled one command and sends the next is not asking for two.
            Err(_)
                if self.wait || self.holders.borrow().iter().any(|holder| holder.is_unwanted()) =>
            {
                stream.send(&Message::Queued).await?;
                let permit = tokio::select! {
                    biased;
                    () = stream.unwanted() => return Ok(None),
                    permit = self.free.acquire() => permit.map_err(|_| self.busy())?,
                };
                stream.send(&Message::Started).await?;
                permit
            }
            Err(_) => return Err(self.busy()),
        };
        self.holders.borrow_mut().push(Arc::clone(stream));
        Ok(Some(Slot { slots: self, holder: stream, _permit: permit }))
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
