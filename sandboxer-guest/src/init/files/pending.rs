//! PendingChanges to files whose caller has given up or died, and that are not yet done or undone.
//!
//! Later requests wait for them. Otherwise an abandoned write could land on top of a newer one.

use std::cell::RefCell;
use std::sync::Arc;

use tokio::sync::Notify;

use crate::wire::Stream;

#[derive(Default)]
pub struct PendingChanges {
    under_way: RefCell<Vec<Arc<Stream>>>,
    ended: Notify,
}

/// A change is under way until this is dropped.
pub struct PendingChange<'a> {
    changes: &'a PendingChanges,
    stream: &'a Arc<Stream>,
}

impl PendingChanges {
    pub fn begin<'a>(&'a self, stream: &'a Arc<Stream>) -> PendingChange<'a> {
        self.under_way.borrow_mut().push(Arc::clone(stream));
        PendingChange { changes: self, stream }
    }

    /// Returns once every change that is still under way has a caller who waits for it.
    pub async fn settled(&self) {
        loop {
            let ended = self.ended.notified();
            if !self.under_way.borrow().iter().any(|stream| stream.is_unwanted()) {
                return;
            }
            ended.await;
        }
    }
}

impl Drop for PendingChange<'_> {
    fn drop(&mut self) {
        self.changes.under_way.borrow_mut().retain(|other| !Arc::ptr_eq(other, self.stream));
        self.changes.ended.notify_waiters();
    }
}
