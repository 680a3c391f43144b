use std::ffi::{CString, c_char, c_int};
use std::path::PathBuf;

use sandboxer_core::embed::WithOptions;
use sandboxer_core::{Identity, Sandbox, build_reachability_report, parse_duration};
use serde::Deserialize;

use crate::buffer::sandboxer_buffer;
use crate::cancel::{sandboxer_cancel, triggered};
use crate::error::sandboxer_error;
use crate::guard::{block_on, guard, offer, produce};
use crate::options::{self, Nothing};
use crate::pointer::{Text, required};

/// A handle on a sandbox, with the identity that its requests give.
pub struct sandboxer_sandbox {
    inner: Sandbox,
    id: CString,
}

impl From<Sandbox> for sandboxer_sandbox {
    fn from(inner: Sandbox) -> Self {
        Self { id: CString::new(inner.id().as_str()).unwrap_or_default(), inner }
    }
}

pub(crate) fn inner(sandbox: Option<&sandboxer_sandbox>) -> sandboxer_core::Result<&Sandbox> {
    Ok(&required("sandbox", sandbox)?.inner)
}

/// Creates a sandbox. `cancel` may be NULL; a create that it cancels is undone, and is "cancelled".
///
/// Options: "name", "profile", "repo", "snapshot", "backend", "image", "build", "ttl", "overrides" (keys of
/// a profile), "identity" (with "actor", "project", "session_id", "run_id"), "detach",
/// "allow_unisolated", "state_dir".
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_create(
    options: Text,
    cancel: Option<&sandboxer_cancel>,
    sandbox: Option<&mut *mut sandboxer_sandbox>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(sandbox, error, || {
        let create = Sandbox::create().with_options(options::parse(&options)?);
        block_on(create.cancel_on(triggered(cancel))).map(Into::into)
    })
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct AttachOptions {
    pub identity: Option<Identity>,
    pub state_dir: Option<PathBuf>,
}

/// Gives a handle on an existing sandbox, by its id or by its name in the identity's project.
/// Options: "identity", "state_dir".
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_attach(
    sandbox_id: Text,
    options: Text,
    sandbox: Option<&mut *mut sandboxer_sandbox>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(sandbox, error, || {
        let AttachOptions { identity, state_dir } = options::parse(&options)?;
        options::broker(state_dir)?
            .attach(sandbox_id.utf8("sandbox_id")?, identity.unwrap_or_default())
            .map(Into::into)
    })
}

/// The sandbox's id. NULL if `sandbox` is.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_id(sandbox: Option<&sandboxer_sandbox>) -> *const c_char {
    sandbox.map_or(std::ptr::null(), |sandbox| sandbox.id.as_ptr())
}

/// Gives the sandbox's status, as JSON.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_status(
    sandbox: Option<&sandboxer_sandbox>,
    status: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(status, error, || sandboxer_buffer::json(block_on(inner(sandbox)?.status())?))
}

/// Gives the part of the sandbox's status that says how to reach it, as JSON.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_build_reachability_report(
    sandbox: Option<&sandboxer_sandbox>,
    report: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(report, error, || {
        sandboxer_buffer::json(build_reachability_report(&block_on(inner(sandbox)?.status())?))
    })
}

/// Moves the sandbox's expiry to `seconds` from now. `status` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_set_ttl(
    sandbox: Option<&sandboxer_sandbox>,
    seconds: f64,
    status: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    offer(status, error, || {
        let ttl = parse_duration(&format!("{seconds:.9}"))?;
        sandboxer_buffer::json(block_on(inner(sandbox)?.set_ttl(ttl))?)
    })
}

/// Moves the sandbox among the modes "none", "allowlist" and "internet", and ends the connections that
/// are no longer allowed. Options: "mode", "allow". `status` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_set_network(
    sandbox: Option<&sandboxer_sandbox>,
    options: Text,
    status: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    offer(status, error, || {
        let change = inner(sandbox)?.set_network().with_options(options::parse(&options)?);
        sandboxer_buffer::json(block_on(change)?)
    })
}

/// Ends every process and keeps the files. It can be repeated, and has no options. `status` may be
/// NULL.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_stop(
    sandbox: Option<&sandboxer_sandbox>,
    options: Text,
    status: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    offer(status, error, || {
        let Nothing {} = options::parse(&options)?;
        sandboxer_buffer::json(block_on(inner(sandbox)?.stop())?)
    })
}

/// Starts a sandbox that has stopped or expired, on the same files. One that runs is left as it is.
/// Options: "ttl", "detach". `status` may be NULL; it has "unclean_stop" if the last writes may be
/// missing.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_resume(
    sandbox: Option<&sandboxer_sandbox>,
    options: Text,
    status: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    offer(status, error, || {
        let resume = inner(sandbox)?.resume().with_options(options::parse(&options)?);
        sandboxer_buffer::json(block_on(resume)?)
    })
}

/// Kills what runs in the sandbox and removes its files. It can be repeated, and frees no handle.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_destroy(
    sandbox: Option<&sandboxer_sandbox>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    guard(error, || block_on(inner(sandbox)?.destroy()))
}

/// Frees the handle, and stops nothing.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_sandbox_free(sandbox: Option<Box<sandboxer_sandbox>>) {
    guard(None, || {
        drop(sandbox);
        Ok(())
    });
}
