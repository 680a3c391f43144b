use std::ffi::c_char;

use sandboxer_core::{Error, ErrorCode, Result};

/// Bytes, or a record as JSON. A NUL follows them, so JSON can be used as a string.
pub struct sandboxer_buffer(Vec<u8>);

impl sandboxer_buffer {
    pub(crate) fn new(mut bytes: Vec<u8>) -> Self {
        bytes.push(0);
        Self(bytes)
    }

    pub(crate) fn json(record: impl serde::Serialize) -> Result<Self> {
        let json = serde_json::to_vec(&record);
        json.map(Self::new).map_err(|error| Error::new(ErrorCode::Internal, error.to_string()))
    }
}

/// Its bytes. NULL if `buffer` is.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_buffer_data(buffer: Option<&sandboxer_buffer>) -> *const c_char {
    buffer.map_or(std::ptr::null(), |buffer| buffer.0.as_ptr().cast())
}

/// How many there are, without the NUL.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_buffer_len(buffer: Option<&sandboxer_buffer>) -> usize {
    buffer.map_or(0, |buffer| buffer.0.len() - 1)
}

#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_buffer_free(buffer: Option<Box<sandboxer_buffer>>) {
    drop(buffer);
}
