use std::ffi::c_int;
use std::path::PathBuf;

use sandboxer_core::{Broker, Doctor, Gc, List, Result, State};
use serde::Deserialize;

use crate::buffer::sandboxer_buffer;
use crate::error::sandboxer_error;
use crate::guard::{block_on, guard, offer, produce};
use crate::options::{self, Amount, Nothing};
use crate::pointer::{Text, required};

/// The operator's view of a state directory. It needs no identity.
pub struct sandboxer_broker(Broker);

pub(crate) fn inner(broker: Option<&sandboxer_broker>) -> Result<&Broker> {
    Ok(&required("broker", broker)?.0)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct BrokerOptions {
    state_dir: Option<PathBuf>,
}

/// Gives a broker. Options: "state_dir".
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_broker_new(
    options: Text,
    broker: Option<&mut *mut sandboxer_broker>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(broker, error, || {
        options::broker(options::parse::<BrokerOptions>(&options)?.state_dir).map(sandboxer_broker)
    })
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ListOptions {
    state: Option<State>,
    project: Option<String>,
}

/// Gives the status of each sandbox, oldest first, as a JSON list. Options: "state", "project".
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_broker_list(
    broker: Option<&sandboxer_broker>,
    options: Text,
    statuses: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(statuses, error, || {
        let ListOptions { state, project } = options::parse(&options)?;
        let list = state.into_iter().fold(inner(broker)?.list(), List::state);
        sandboxer_buffer::json(block_on(project.into_iter().fold(list, List::project))?)
    })
}

/// Gives one sandbox's status, as JSON.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_broker_get(
    broker: Option<&sandboxer_broker>,
    sandbox_id: Text,
    status: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(status, error, || {
        sandboxer_buffer::json(block_on(inner(broker)?.get(sandbox_id.utf8("sandbox_id")?))?)
    })
}

/// Kills what runs in a sandbox and removes its files.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_broker_destroy(
    broker: Option<&sandboxer_broker>,
    sandbox_id: Text,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    guard(error, || block_on(inner(broker)?.destroy(sandbox_id.utf8("sandbox_id")?)))
}

/// Gives every request that was made of a sandbox, as a JSON list. It has no options.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_broker_audit(
    broker: Option<&sandboxer_broker>,
    sandbox_id: Text,
    options: Text,
    entries: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(entries, error, || {
        let Nothing {} = options::parse(&options)?;
        sandboxer_buffer::json(block_on(inner(broker)?.audit(sandbox_id.utf8("sandbox_id")?))?)
    })
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DoctorOptions {
    backend: Option<String>,
}

/// Tries each backend for real, and gives a JSON list with "backend", "ok" and any "error".
/// Options: "backend", to try only that one.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_broker_doctor(
    broker: Option<&sandboxer_broker>,
    options: Text,
    diagnoses: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(diagnoses, error, || {
        let DoctorOptions { backend } = options::parse(&options)?;
        sandboxer_buffer::json(block_on(
            backend.into_iter().fold(inner(broker)?.doctor(), Doctor::backend),
        )?)
    })
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct GcOptions {
    older_than: Option<Amount>,
    dry_run: bool,
    all: bool,
}

/// Removes the sandboxes that ended long ago, and what crashes left; but not those whose changes were
/// never applied, pulled or snapshotted. Options: "older_than", "dry_run", "all". `report` may be NULL; it
/// is JSON, with "removed", "spared" and "failed".
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_broker_gc(
    broker: Option<&sandboxer_broker>,
    options: Text,
    report: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    offer(report, error, || {
        let GcOptions { older_than, dry_run, all } = options::parse(&options)?;
        let gc = inner(broker)?.gc().dry_run(dry_run).all(all);
        sandboxer_buffer::json(block_on(
            older_than.map(Amount::duration).transpose()?.into_iter().fold(gc, Gc::older_than),
        )?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_broker_free(broker: Option<Box<sandboxer_broker>>) {
    drop(broker);
}
