//! Reading through C's pointers. Handles need none of this: they are `Option<&T>` and
//! `Option<Box<T>>`, which are plain pointers in the ABI.

use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;

use sandboxer_core::{Error, ErrorCode, Result};

pub fn invalid(message: String) -> Error {
    Error::new(ErrorCode::InvalidRequest, message)
}

pub fn required<T>(name: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| invalid(format!("{name} is NULL")))
}

/// A `const char *` argument. Only C can make one, so it is null or a string that lasts the call.
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    pub fn optional(&self) -> Option<&OsStr> {
        // SAFETY: it is not null, and the header asks for a string that ends with a NUL.
        (!self.0.is_null()).then(|| OsStr::from_bytes(unsafe { CStr::from_ptr(self.0) }.to_bytes()))
    }

    pub fn bytes(&self, name: &str) -> Result<&OsStr> {
        required(name, self.optional())
    }

    pub fn utf8(&self, name: &str) -> Result<&str> {
        self.bytes(name)?.to_str().ok_or_else(|| invalid(format!("{name} is not valid UTF-8")))
    }
}

/// An array that C gave as a pointer and a count. An empty one may be null.
///
/// # Safety
///
/// Unless it is null, `items` must point at `count` values that last for `'a`.
pub unsafe fn slice<'a, T>(name: &str, items: *const T, count: usize) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    required(name, (!items.is_null()).then_some(()))?;
    if count.checked_mul(size_of::<T>()).is_none_or(|bytes| bytes > isize::MAX as usize) {
        return Err(invalid(format!("the length of {name} is impossible")));
    }
    // SAFETY: it is not null, its size fits, and the caller vouches for the rest.
    Ok(unsafe { std::slice::from_raw_parts(items, count) })
}
