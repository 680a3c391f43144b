//! The built-in backends. Each has a folder, with the same names in it:
//!
//! | | |
//! |---|---|
//! | `mod.rs` | its [`Backend`]: create, start, stop and remove |
//! | `plan.rs` | its table of a profile, and the plan that it makes of one |
//! | `snapshots.rs` | its own kind of snapshot, if it has one |
//! | `driver/` | what talks to its engine, if it has one |

mod bwrap;
mod compose;
mod container;
#[cfg(feature = "kubernetes")]
mod kubernetes;
mod local;
mod multipass;
mod namespace;
mod packer;

use std::sync::Arc;

use crate::backend::Backend;

/// The backends that every broker has.
pub fn built_in() -> Vec<Arc<dyn Backend>> {
    vec![
        Arc::new(namespace::Namespace),
        Arc::new(bwrap::Bwrap),
        Arc::new(container::Container::Podman),
        Arc::new(container::Container::Docker),
        Arc::new(multipass::Multipass),
        Arc::new(compose::Compose),
        Arc::new(packer::Packer),
        #[cfg(feature = "kubernetes")]
        Arc::new(kubernetes::Kubernetes),
        Arc::new(local::Local),
    ]
}

/// The JSON Schema of a profile, with the tables of these backends.
#[cfg(feature = "schema")]
pub fn profile_schema() -> serde_json::Value {
    use serde_json::json;
    let mut generator = schemars::generate::SchemaSettings::draft07().into_generator();
    let program = json!({"type": "object", "properties": {"program": {"type": "string"}}, "additionalProperties": false});
    let tables = [
        ("ssh", json!(generator.subschema_for::<crate::backend::kit::remote::Ssh>())),
        ("compose-ssh", json!(generator.subschema_for::<compose::Settings>())),
        ("vm-packer", json!(generator.subschema_for::<packer::Settings>())),
        #[cfg(feature = "kubernetes")]
        ("kubernetes", json!(generator.subschema_for::<kubernetes::Settings>())),
    ];
    let mut schema = json!(generator.into_root_schema_for::<crate::profile::Profile>());
    for (name, table) in
        tables.into_iter().chain(["bwrap", "podman", "docker"].map(|it| (it, program.clone())))
    {
        schema["properties"][name] = table;
    }
    schema["additionalProperties"] = false.into();
    // A status has these as numbers, and a profile also as text.
    for size in ["memory", "disk", "shm", "min_free_disk"] {
        schema["definitions"]["Limits"]["properties"][size]["type"] = json!(["integer", "string"]);
    }
    schema
}
