//! The boundary: results go out through pointers, errors become objects, and no panic gets past.

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::ptr::null_mut;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::Thread;

use sandboxer_core::{Error, ErrorCode, Result};

use crate::error::sandboxer_error;
use crate::pointer::required;

/// Runs the body of an export that has no result.
pub fn guard(error: Option<&mut *mut sandboxer_error>, body: impl FnOnce() -> Result<()>) -> c_int {
    let outcome = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let said = panic
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(panic.downcast_ref::<&str>().copied());
        Err(Error::new(
            ErrorCode::Internal,
            format!("sandboxer panicked: {}", said.unwrap_or("no message")),
        ))
    });
    if let Some(error) = error {
        *error = outcome
            .as_ref()
            .err()
            .map_or(null_mut(), |error| Box::into_raw(Box::new(error.into())));
    }
    if outcome.is_ok() { 0 } else { -1 }
}

/// Runs the body of an export whose result the caller must take.
pub fn produce<T>(
    out: Option<&mut *mut T>,
    error: Option<&mut *mut sandboxer_error>,
    body: impl FnOnce() -> Result<T>,
) -> c_int {
    match out {
        None => guard(error, || required("the pointer for the result", None)),
        out => offer(out, error, body),
    }
}

/// Runs the body of an export whose result the caller may do without.
pub fn offer<T>(
    mut out: Option<&mut *mut T>,
    error: Option<&mut *mut sandboxer_error>,
    body: impl FnOnce() -> Result<T>,
) -> c_int {
    out.iter_mut().for_each(|out| **out = null_mut());
    guard(error, || {
        let value = body()?;
        if let Some(out) = out {
            *out = Box::into_raw(Box::new(value));
        }
        Ok(())
    })
}

/// Runs `work` on the calling thread, while the runtime's threads move the bytes. Unlike Tokio's
/// own `block_on`, it may be nested, so that a callback can call the library.
pub fn block_on<T>(work: impl IntoFuture<Output = Result<T>>) -> Result<T> {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let _runtime = sandboxer_core::embed::runtime()?.enter();
    let waker = Waker::from(Arc::new(Unpark(std::thread::current())));
    let mut work = pin!(work.into_future());
    loop {
        match work.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(result) => {
                // This call may have taken a wake-up that was meant for one around it.
                waker.wake();
                return result;
            }
            Poll::Pending => std::thread::park(),
        }
    }
}

#[test]
fn a_panic_becomes_an_error() {
    let (mut result, mut error) = (std::ptr::dangling_mut::<u8>(), null_mut());
    assert_eq!(produce(Some(&mut result), Some(&mut error), || panic!("oh no")), -1);
    // SAFETY: `produce` has made it with `Box::into_raw`.
    let error = unsafe { Box::from_raw(error) };
    assert_eq!(
        (&*error.code, &*error.message, result),
        (c"internal", c"sandboxer panicked: oh no", null_mut())
    );
}
