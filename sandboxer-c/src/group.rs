use std::ffi::c_int;
use std::path::PathBuf;

use sandboxer_core::embed::WithOptions;
use sandboxer_core::options::refusal;
use sandboxer_core::{Group, Result};

use crate::buffer::sandboxer_buffer;
use crate::cancel::{sandboxer_cancel, until};
use crate::error::sandboxer_error;
use crate::guard::{block_on, guard, produce};
use crate::options;
use crate::pointer::{Text, required};
use crate::sandbox::{AttachOptions, sandboxer_sandbox};

/// A handle on the services of a compose file. Freeing it stops nothing.
pub struct sandboxer_group(Group);

fn inner(group: Option<&sandboxer_group>) -> Result<&Group> {
    Ok(&required("group", group)?.0)
}

/// Brings up a group, whole or not at all. `files` is a JSON list of the paths of compose files, which are merged.
/// `cancel` may be NULL.
///
/// Options: "name", "project_dir", "env" (values for the files' variables), "profile", "overrides", "ttl",
/// "identity", "detach", "state_dir".
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_group_up(
    files: Text,
    options: Text,
    cancel: Option<&sandboxer_cancel>,
    group: Option<&mut *mut sandboxer_group>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(group, error, || {
        let files: Vec<PathBuf> = serde_json::from_str(files.utf8("files")?)
            .map_err(|error| refusal(&format!("files is not a JSON list of paths: {error}")))?;
        until(cancel, Group::up(files).with_options(options::parse(&options)?)).map(sandboxer_group)
    })
}

/// Gives a handle on an existing group, by its id or by its name in the identity's project.
/// Options: "identity", "state_dir".
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_group_attach(
    group_id: Text,
    options: Text,
    group: Option<&mut *mut sandboxer_group>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(group, error, || {
        let AttachOptions { identity, state_dir } = options::parse(&options)?;
        let broker = options::broker(state_dir)?;
        broker
            .attach_group(group_id.utf8("group_id")?, identity.unwrap_or_default())
            .map(sandboxer_group)
    })
}

/// Gives a new handle on the sandbox of one service.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_group_service(
    group: Option<&sandboxer_group>,
    name: Text,
    sandbox: Option<&mut *mut sandboxer_sandbox>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(sandbox, error, || Ok(inner(group)?.service(name.utf8("name")?)?.clone().into()))
}

/// Gives the group's status, as JSON: "group_id", "name", "services" and "warnings".
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_group_status(
    group: Option<&sandboxer_group>,
    status: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(status, error, || sandboxer_buffer::json(block_on(inner(group)?.status())?))
}

/// Destroys every service, and the group's volumes. It can be repeated.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_group_down(
    group: Option<&sandboxer_group>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    guard(error, || block_on(inner(group)?.down()))
}

#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_group_free(group: Option<Box<sandboxer_group>>) {
    drop(group);
}
