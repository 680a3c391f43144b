use std::ffi::{CString, c_char};
use std::ptr::null;

/// Why a call failed.
pub struct sandboxer_error {
    pub(crate) code: CString,
    pub(crate) message: CString,
    hint: Option<CString>,
}

impl From<&sandboxer_core::Error> for sandboxer_error {
    fn from(error: &sandboxer_core::Error) -> Self {
        let text = |text: &str| CString::new(text.replace('\0', r"\0")).unwrap_or_default();
        Self {
            code: text(error.code().as_str()),
            message: text(error.message()),
            hint: error.hint().map(text),
        }
    }
}

/// A stable word for a program to branch on, such as "expired". NULL if `error` is.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_error_code(error: Option<&sandboxer_error>) -> *const c_char {
    error.map_or(null(), |error| error.code.as_ptr())
}

/// A sentence that names the cause. NULL if `error` is.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_error_message(error: Option<&sandboxer_error>) -> *const c_char {
    error.map_or(null(), |error| error.message.as_ptr())
}

/// The fix, or NULL if none is known.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_error_hint(error: Option<&sandboxer_error>) -> *const c_char {
    error.and_then(|error| error.hint.as_ref()).map_or(null(), |hint| hint.as_ptr())
}

#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_error_free(error: Option<Box<sandboxer_error>>) {
    drop(error);
}
