use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;

use sandboxer_core::ExecResult;
use sandboxer_core::embed::WithOptions;

use crate::buffer::{sandboxer_buffer, sandboxer_buffer_data};
use crate::cancel::{sandboxer_cancel, triggered};
use crate::error::sandboxer_error;
use crate::guard::{block_on, produce};
use crate::options;
use crate::pointer::{Text, slice};
use crate::sandbox::{inner, sandboxer_sandbox};

/// Takes output as it comes, on the thread that called `sandboxer_exec`. `stream` is 1 for stdout
/// and 2 for stderr; `data` lasts until it returns. Returning anything but 0 kills the command,
/// and fails the call with "io".
///
/// It may call the library. It must not throw, `longjmp` or fork.
pub type sandboxer_output_fn = Option<
    unsafe extern "C" fn(
        user_data: *mut c_void,
        stream: c_int,
        data: *const c_char,
        len: usize,
    ) -> c_int,
>;

/// The end of a command that started.
pub struct sandboxer_result {
    inner: ExecResult,
    json: OnceLock<Option<sandboxer_buffer>>,
}

impl From<ExecResult> for sandboxer_result {
    fn from(inner: ExecResult) -> Self {
        Self { inner, json: OnceLock::new() }
    }
}

#[derive(Clone, Copy)]
struct UserData(*mut c_void);

// SAFETY: `block_on` polls on the calling thread, so the pointer never goes to another.
unsafe impl Send for UserData {}

impl UserData {
    fn get(self) -> *mut c_void {
        self.0
    }
}

/// Runs a program with exactly the `argc` arguments of `argv`, and waits until it exits.
///
/// A non-zero exit, a timeout and a cancel are results, not errors. Its stdin is `stdin_data`, or
/// /dev/null if that is NULL. `on_output` and `cancel` may be NULL.
///
/// Options: "cwd", "env" (an object), "timeout", "max_output", "merge_stderr", "user",
/// "credential_routes" (a list).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sandboxer_exec(
    sandbox: Option<&sandboxer_sandbox>,
    argv: *const *const c_char,
    argc: usize,
    options: Text,
    stdin_data: *const c_void,
    stdin_len: usize,
    on_output: sandboxer_output_fn,
    user_data: *mut c_void,
    cancel: Option<&sandboxer_cancel>,
    result: Option<&mut *mut sandboxer_result>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(result, error, || {
        // SAFETY: the header asks for `argc` strings, and a `Text` is one such pointer.
        let argv = unsafe { slice("argv", argv.cast::<Text>(), argc) }?;
        // SAFETY: the header asks for `stdin_len` bytes.
        let stdin = unsafe { slice("stdin_data", stdin_data.cast::<u8>(), stdin_len) }?;
        let argv =
            argv.iter().map(|arg| arg.bytes("an item of argv")).collect::<Result<Vec<_>, _>>()?;
        let mut exec = inner(sandbox)?.exec(argv).with_options(options::parse(&options)?);
        if !stdin_data.is_null() {
            exec = exec.stdin_from(stdin);
        }
        if let Some(callback) = on_output {
            let sink = |stream| {
                let user_data = UserData(user_data);
                move |bytes: &[u8]| {
                    // SAFETY: the caller gave this function for this `user_data`, and `bytes` outlasts it.
                    match unsafe {
                        callback(user_data.get(), stream, bytes.as_ptr().cast(), bytes.len())
                    } {
                        0 => Ok(()),
                        code => Err(std::io::Error::other(format!("the callback returned {code}"))),
                    }
                }
            };
            exec = exec.on_stdout(sink(1)).on_stderr(sink(2));
        }
        block_on(exec.cancel_on(triggered(cancel))).map(Into::into)
    })
}

/// The whole result as JSON, with its "outcome", "signal", "truncated", "duration" and any
/// "limits_reached". NULL if `result` is.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_result_json(result: Option<&sandboxer_result>) -> *const c_char {
    let json =
        result.map(|result| result.json.get_or_init(|| sandboxer_buffer::json(&result.inner).ok()));
    sandboxer_buffer_data(json.and_then(Option::as_ref))
}

/// The command's exit code, or -1 if it did not exit by itself.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_result_exit_code(result: Option<&sandboxer_result>) -> c_int {
    result.and_then(|result| result.inner.exit_code).unwrap_or(-1)
}

/// The `*len` bytes that were kept of stdout, with a line that marks any cut. No NUL follows them.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_result_stdout(
    result: Option<&sandboxer_result>,
    len: Option<&mut usize>,
) -> *const c_char {
    lend(result.map(|result| &result.inner.stdout), len)
}

/// The `*len` bytes that were kept of stderr, with a line that marks any cut. No NUL follows them.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_result_stderr(
    result: Option<&sandboxer_result>,
    len: Option<&mut usize>,
) -> *const c_char {
    lend(result.map(|result| &result.inner.stderr), len)
}

fn lend(bytes: Option<&Vec<u8>>, len: Option<&mut usize>) -> *const c_char {
    let bytes = bytes.filter(|bytes| !bytes.is_empty());
    if let Some(len) = len {
        *len = bytes.map_or(0, Vec::len);
    }
    // C may not pass on the dangling pointer of an empty `Vec`, even with a length of 0.
    bytes.map_or(c"".as_ptr(), |bytes| bytes.as_ptr().cast())
}

#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_result_free(result: Option<Box<sandboxer_result>>) {
    drop(result);
}
