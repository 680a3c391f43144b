use std::ffi::{c_int, c_void};

use sandboxer_core::{Result, frames};

use crate::buffer::sandboxer_buffer;
use crate::cancel::{sandboxer_cancel, until};
use crate::error::sandboxer_error;
use crate::guard::{block_on, produce};
use crate::pointer::{Text, slice};
use crate::process::{self, sandboxer_process};
use crate::sandbox::{inner, sandboxer_sandbox};

fn text(frame: Result<String>) -> Result<sandboxer_buffer> {
    frame.map(|text| sandboxer_buffer::new(text.into()))
}

/// Gives the "status" frame of a sandbox whose terminal has this size.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_frames_status(
    sandbox: Option<&sandboxer_sandbox>,
    rows: u16,
    cols: u16,
    frame: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(frame, error, || text(block_on(frames::status(inner(sandbox)?, rows, cols))))
}

/// Gives the "acl" frame.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_frames_acl(
    sandbox: Option<&sandboxer_sandbox>,
    frame: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(frame, error, || text(block_on(frames::acl(inner(sandbox)?))))
}

/// Gives a "data" frame, of up to 64 KiB.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sandboxer_frames_data(
    data: *const c_void,
    len: usize,
    frame: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    // SAFETY: the header asks for `len` bytes.
    produce(frame, error, || text(frames::data(unsafe { slice("data", data.cast(), len) }?)))
}

/// Gives an "input" frame, of up to 64 KiB.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sandboxer_frames_input(
    data: *const c_void,
    len: usize,
    frame: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    // SAFETY: the header asks for `len` bytes.
    produce(frame, error, || text(frames::input(unsafe { slice("data", data.cast(), len) }?)))
}

/// Gives a "resize" frame.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_frames_resize(
    rows: u16,
    cols: u16,
    frame: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(frame, error, || text(frames::resize(rows, cols)))
}

/// Gives the next "data" frame of a process's stdout: of at most `max_bytes`, and no sooner than
/// `max_rate` frames a second allow. It is empty at the end. `cancel` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_frames_next_data(
    process: Option<&sandboxer_process>,
    max_bytes: usize,
    max_rate: f64,
    cancel: Option<&sandboxer_cancel>,
    frame: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(frame, error, || {
        text(
            until(cancel, frames::next_data(process::inner(process)?, max_bytes, max_rate))
                .map(Option::unwrap_or_default),
        )
    })
}

/// Reads a frame that has come in. `fields` is JSON: an object with a "kind" and the frame's fields, or
/// `null` for text that is no frame. `data` may be NULL; it gets the bytes that the frame carries.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_frames_parse(
    frame: Text,
    fields: Option<&mut *mut sandboxer_buffer>,
    mut data: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    data.iter_mut().for_each(|data| **data = std::ptr::null_mut());
    produce(fields, error, || {
        let frame = frames::parse(frame.utf8("frame")?)?;
        let fields = sandboxer_buffer::json(&frame)?;
        let bytes = frame.map(frames::Frame::into_data).unwrap_or_default();
        if let Some(data) = data {
            *data = Box::into_raw(Box::new(sandboxer_buffer::new(bytes)));
        }
        Ok(fields)
    })
}
