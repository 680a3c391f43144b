use std::ffi::c_int;
use std::path::PathBuf;

use sandboxer_core::embed::WithOptions;
use sandboxer_core::{Broker, Result};
use serde::Deserialize;

use crate::buffer::sandboxer_buffer;
use crate::error::sandboxer_error;
use crate::guard::{block_on, guard, offer, produce};
use crate::options::{self, Nothing};
use crate::pointer::{Text, required};

/// The operator's view of a state directory. It needs no identity. A `sandbox_id` may also be a name
/// that only one project has.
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

/// Gives the status of each sandbox, oldest first, as a JSON list. Options: "state", "project".
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_broker_list(
    broker: Option<&sandboxer_broker>,
    options: Text,
    statuses: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(statuses, error, || {
        let list = inner(broker)?.list().with_options(options::parse(&options)?);
        sandboxer_buffer::json(block_on(list)?)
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

/// Ends every process of a sandbox and keeps its files. It has no options. `status` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_broker_stop(
    broker: Option<&sandboxer_broker>,
    sandbox_id: Text,
    options: Text,
    status: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    offer(status, error, || {
        let Nothing {} = options::parse(&options)?;
        sandboxer_buffer::json(block_on(inner(broker)?.stop(sandbox_id.utf8("sandbox_id")?))?)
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

/// Gives every request that was made of a sandbox, as a JSON list. Options: "tail", for the last so many;
/// "since", a time or how long ago.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_broker_audit(
    broker: Option<&sandboxer_broker>,
    sandbox_id: Text,
    options: Text,
    entries: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(entries, error, || {
        let audit = inner(broker)?.audit(sandbox_id.utf8("sandbox_id")?);
        sandboxer_buffer::json(block_on(audit.with_options(options::parse(&options)?))?)
    })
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
        let doctor = inner(broker)?.doctor().with_options(options::parse(&options)?);
        sandboxer_buffer::json(block_on(doctor)?)
    })
}

/// Removes the sandboxes that ended long ago, and what crashes left; but not those whose changes were
/// never applied, pulled or snapshotted. Options: "older_than", "dry_run", "all". `report` may be NULL; it
/// is JSON, with "removed", "spared", "failed" and "unchecked".
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_broker_gc(
    broker: Option<&sandboxer_broker>,
    options: Text,
    report: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    offer(report, error, || {
        let gc = inner(broker)?.gc().with_options(options::parse(&options)?);
        sandboxer_buffer::json(block_on(gc)?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_broker_free(broker: Option<Box<sandboxer_broker>>) {
    drop(broker);
}
