//! Room for a payload. Large buffers are used again: the allocator would give each back to the
//! kernel, which would then have to clear the pages of the next.

use std::sync::Mutex;

use bytes::Bytes;

use super::MAX_CHUNK;

/// From this size on, a payload gets a buffer that could hold any.
const LARGE: usize = MAX_CHUNK / 4;
const MAX_SPARE: usize = 4;

/// Nobody waits for this lock, which a forked child may have inherited locked.
static SPARE: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

/// An empty buffer with room for `length` bytes or more.
pub fn take(length: usize) -> Vec<u8> {
    if !(LARGE..=MAX_CHUNK).contains(&length) {
        return Vec::with_capacity(length);
    }
    let spare = SPARE.try_lock().ok().and_then(|mut spare| spare.pop());
    spare.unwrap_or_else(|| Vec::with_capacity(MAX_CHUNK))
}

/// Turns `buffer` into `Bytes`. A large buffer returns to the pool when those are dropped.
pub fn lend(buffer: Vec<u8>) -> Bytes {
    if buffer.capacity() == MAX_CHUNK { Bytes::from_owner(Lent(buffer)) } else { buffer.into() }
}

struct Lent(Vec<u8>);

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        if let Some(mut spare) = SPARE.try_lock().ok().filter(|spare| spare.len() < MAX_SPARE) {
            self.0.clear();
            spare.push(std::mem::take(&mut self.0));
        }
    }
}
