//! State that does not cross a `fork`.

use std::sync::OnceLock;

/// One `T` for each process that uses it.
///
/// A forked child inherits its parent's sockets, and locks held by threads that it does not have.
/// So it gets a fresh `T`, and never touches the parent's, not even to drop it.
pub struct PerProcess<T> {
    own: OnceLock<(u32, T)>,
    descendant: OnceLock<Box<Self>>,
}

impl<T> PerProcess<T> {
    /// An empty cell.
    pub const fn new() -> Self {
        Self { own: OnceLock::new(), descendant: OnceLock::new() }
    }

    /// This process's `T`, which `make` makes if there is none.
    pub fn get_or_init(&self, make: impl FnOnce() -> T) -> &T {
        let pid = std::process::id();
        match self.own.get() {
            Some((owner, _)) if *owner != pid => {
                self.descendant.get_or_init(Box::default).get_or_init(make)
            }
            _ => &self.own.get_or_init(|| (pid, make())).1,
        }
    }

    /// This process's `T`, if it has one.
    pub fn get(&self) -> Option<&T> {
        match self.own.get()? {
            (owner, value) if *owner == std::process::id() => Some(value),
            _ => self.descendant.get()?.get(),
        }
    }
}

impl<T> From<T> for PerProcess<T> {
    fn from(value: T) -> Self {
        Self { own: (std::process::id(), value).into(), descendant: OnceLock::new() }
    }
}

impl<T> Default for PerProcess<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        if self.own.get().is_some_and(|(owner, _)| *owner != std::process::id()) {
            std::mem::forget(self.own.take());
        }
    }
}
