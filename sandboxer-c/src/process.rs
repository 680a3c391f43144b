use std::ffi::{CString, c_char, c_int, c_void};

use sandboxer_core::embed::WithOptions;
use sandboxer_core::{Process, Result};

use crate::buffer::sandboxer_buffer;
use crate::cancel::{sandboxer_cancel, until};
use crate::error::sandboxer_error;
use crate::exec::sandboxer_result;
use crate::guard::{block_on, guard, produce};
use crate::options;
use crate::pointer::{Text, required, slice};
use crate::sandbox::{self, sandboxer_sandbox};

/// A handle on a background process, with its own place in the output.
pub struct sandboxer_process {
    inner: Process,
    id: CString,
}

impl From<Process> for sandboxer_process {
    fn from(inner: Process) -> Self {
        Self { id: CString::new(inner.id()).unwrap_or_default(), inner }
    }
}

pub(crate) fn inner(process: Option<&sandboxer_process>) -> Result<&Process> {
    Ok(&required("process", process)?.inner)
}

/// Starts a program in the background, where it goes on with no caller.
///
/// Options: "cwd", "env", "timeout" (by default none), "merge_stderr", "user", "credential_routes",
/// and "pty", a list of rows and columns, for a terminal.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sandboxer_spawn(
    sandbox: Option<&sandboxer_sandbox>,
    argv: *const *const c_char,
    argc: usize,
    options: Text,
    process: Option<&mut *mut sandboxer_process>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(process, error, || {
        // SAFETY: the header asks for `argc` strings, and a `Text` is one such pointer.
        let argv = unsafe { slice("argv", argv.cast::<Text>(), argc) }?;
        let argv =
            argv.iter().map(|arg| arg.bytes("an item of argv")).collect::<Result<Vec<_>>>()?;
        let spawn = sandbox::inner(sandbox)?.spawn(argv).with_options(options::parse(&options)?);
        block_on(spawn).map(Into::into)
    })
}

/// Gives the background processes as a JSON list, each with "process_id", "argv", "pid", "member",
/// "pty" and "running".
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_processes(
    sandbox: Option<&sandboxer_sandbox>,
    processes: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(processes, error, || {
        let processes = block_on(sandbox::inner(sandbox)?.processes())?;
        sandboxer_buffer::json(processes.iter().map(Process::info).collect::<Vec<_>>())
    })
}

/// Gives a new handle on a background process, which reads from the oldest output that is kept.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_process_attach(
    sandbox: Option<&sandboxer_sandbox>,
    process_id: Text,
    process: Option<&mut *mut sandboxer_process>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(process, error, || {
        block_on(sandbox::inner(sandbox)?.process(process_id.utf8("process_id")?)).map(Into::into)
    })
}

/// The process's id. NULL if `process` is.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_process_id(process: Option<&sandboxer_process>) -> *const c_char {
    process.map_or(std::ptr::null(), |process| process.id.as_ptr())
}

/// Writes to the process's stdin or terminal, and waits while that is full. `cancel` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sandboxer_process_write(
    process: Option<&sandboxer_process>,
    data: *const c_void,
    len: usize,
    cancel: Option<&sandboxer_cancel>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    guard(error, || {
        // SAFETY: the header asks for `len` bytes.
        let data = unsafe { slice("data", data.cast::<u8>(), len) }?;
        until(cancel, inner(process)?.write(data))
    })
}

/// Closes the process's stdin. On a terminal, this types the end-of-file key.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_process_close_stdin(
    process: Option<&sandboxer_process>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    guard(error, || block_on(inner(process)?.close_stdin()))
}

/// Changes the size of the process's terminal.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_process_resize(
    process: Option<&sandboxer_process>,
    rows: u16,
    cols: u16,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    guard(error, || block_on(inner(process)?.resize(rows, cols)))
}

/// Signal 9 kills the process with all that it started. Any other goes to its process group.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_process_kill(
    process: Option<&sandboxer_process>,
    signal: c_int,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    guard(error, || block_on(inner(process)?.kill(signal)))
}

/// Gives this handle's next output, which is empty at the end. Options: "stream" ("stdout" or
/// "stderr"), and "timeout", after which it fails with "wait_timeout". `cancel` and `lost` may be
/// NULL; `*lost` is how many bytes before these are no longer kept.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_process_read(
    process: Option<&sandboxer_process>,
    options: Text,
    cancel: Option<&sandboxer_cancel>,
    data: Option<&mut *mut sandboxer_buffer>,
    lost: Option<&mut u64>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(data, error, || {
        let chunk = until(cancel, inner(process)?.read().with_options(options::parse(&options)?))?;
        if let Some(lost) = lost {
            *lost = chunk.lost;
        }
        Ok(sandboxer_buffer::new(chunk.data))
    })
}

/// Waits for the process's result. Options: "timeout", after which it fails with "wait_timeout"
/// and kills nothing; 0 only polls. `cancel` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_process_wait(
    process: Option<&sandboxer_process>,
    options: Text,
    cancel: Option<&sandboxer_cancel>,
    result: Option<&mut *mut sandboxer_result>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(result, error, || {
        let wait = inner(process)?.wait().with_options(options::parse(&options)?);
        until(cancel, wait).map(Into::into)
    })
}

/// Frees the handle, and stops nothing.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_process_free(process: Option<Box<sandboxer_process>>) {
    guard(None, || {
        drop(process);
        Ok(())
    });
}
