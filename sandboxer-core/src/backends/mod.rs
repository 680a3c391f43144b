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
