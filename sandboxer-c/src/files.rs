use std::ffi::{c_int, c_void};

use sandboxer_core::embed::WithOptions;

use crate::buffer::sandboxer_buffer;
use crate::cancel::{sandboxer_cancel, until};
use crate::error::sandboxer_error;
use crate::guard::{block_on, guard, offer, produce};
use crate::options::{self, Nothing};
use crate::pointer::{Text, slice};
use crate::sandbox::{inner, sandboxer_sandbox};

/// Gives a file's contents. Options: "offset", "length", "max_bytes", "user".
///
/// Inside, a relative path starts at the working directory, and an absolute one is the sandbox's own.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_read_file(
    sandbox: Option<&sandboxer_sandbox>,
    path: Text,
    options: Text,
    contents: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(contents, error, || {
        let read = inner(sandbox)?.read_file(path.bytes("path")?);
        block_on(read.with_options(options::parse(&options)?)).map(sandboxer_buffer::new)
    })
}

/// Writes a whole file, or nothing, and makes its parents. Options: "mode" (a number), "user".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sandboxer_write_file(
    sandbox: Option<&sandboxer_sandbox>,
    path: Text,
    data: *const c_void,
    len: usize,
    options: Text,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    guard(error, || {
        // SAFETY: the header asks for `len` bytes.
        let data = unsafe { slice("data", data.cast::<u8>(), len) }?;
        let write = inner(sandbox)?.write_file(path.bytes("path")?, data);
        block_on(write.with_options(options::parse(&options)?))
    })
}

/// Removes a file, a link or a folder. Options: "recursive".
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_remove(
    sandbox: Option<&sandboxer_sandbox>,
    path: Text,
    options: Text,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    guard(error, || {
        let remove = inner(sandbox)?.remove(path.bytes("path")?);
        block_on(remove.with_options(options::parse(&options)?))
    })
}

/// Gives the entries of a folder, as a JSON list of what `sandboxer_stat` gives. It has no options.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_list_dir(
    sandbox: Option<&sandboxer_sandbox>,
    path: Text,
    options: Text,
    entries: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(entries, error, || {
        let Nothing {} = options::parse(&options)?;
        sandboxer_buffer::json(block_on(inner(sandbox)?.list_dir(path.bytes("path")?))?)
    })
}

/// Gives the "name", "kind", "size", "mode" and "modified_at" of what is at a path, as JSON.
/// It has no options.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_stat(
    sandbox: Option<&sandboxer_sandbox>,
    path: Text,
    options: Text,
    entry: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(entry, error, || {
        let Nothing {} = options::parse(&options)?;
        sandboxer_buffer::json(block_on(inner(sandbox)?.stat(path.bytes("path")?))?)
    })
}

/// Copies a file or a tree of the host to exactly `path` inside. Options: "user". `cancel` and
/// `report` may be NULL; the report is JSON, with "files", "bytes", "omitted" and "withheld".
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_upload(
    sandbox: Option<&sandboxer_sandbox>,
    host_path: Text,
    path: Text,
    options: Text,
    cancel: Option<&sandboxer_cancel>,
    report: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    offer(report, error, || {
        let upload = inner(sandbox)?.upload(host_path.bytes("host_path")?, path.bytes("path")?);
        sandboxer_buffer::json(until(cancel, upload.with_options(options::parse(&options)?))?)
    })
}

/// Copies a file or a tree from inside to exactly `host_path`, also after the expiry. A tree that
/// would replace the host's own changes is a "conflict". Options: "overwrite", "max_bytes", "user".
/// `cancel` and `report` are as for `sandboxer_upload`.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_download(
    sandbox: Option<&sandboxer_sandbox>,
    path: Text,
    host_path: Text,
    options: Text,
    cancel: Option<&sandboxer_cancel>,
    report: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    offer(report, error, || {
        let download = inner(sandbox)?.download(path.bytes("path")?, host_path.bytes("host_path")?);
        sandboxer_buffer::json(until(cancel, download.with_options(options::parse(&options)?))?)
    })
}
