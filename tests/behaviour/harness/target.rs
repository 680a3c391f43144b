//! The backends under test.

use std::path::PathBuf;

use sandboxer_core::backend::Capability;
use sandboxer_core::{Broker, Diagnosis};

const HOST_BACKENDS: [&str; 3] = ["namespace", "bwrap", "local"];

pub struct Target {
    pub backend: String,
    pub profile: Option<PathBuf>,
    pub capabilities: Vec<Capability>,
    /// It does not work here, and nobody said that it must.
    pub missing: bool,
}

impl Target {
    pub fn all() -> Vec<Self> {
        if let Some(profile) = std::env::var_os("SANDBOXER_TEST_PROFILE").map(PathBuf::from) {
            let backend = Broker::new().unwrap().profile(&profile).unwrap().backend;
            return vec![Self { profile: Some(profile), ..Self::named(&backend, true) }];
        }
        match std::env::var("SANDBOXER_TEST_BACKENDS") {
            Ok(names) => names.split(',').map(|name| Self::named(name, true)).collect(),
            Err(_) => HOST_BACKENDS.map(|name| Self::named(name, false)).into(),
        }
    }

    /// For the cases that are about the broker or the command line, and no backend in particular.
    pub fn default_backend() -> Option<Self> {
        Self::all().into_iter().find(|target| target.backend == HOST_BACKENDS[0])
    }

    fn named(name: &str, required: bool) -> Self {
        static DIAGNOSES: std::sync::LazyLock<Vec<Diagnosis>> = std::sync::LazyLock::new(|| {
            let state = tempfile::tempdir().unwrap();
            let broker = Broker::builder().state_dir(&state).build().unwrap();
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            runtime.block_on(broker.doctor())
        });
        let diagnosis = DIAGNOSES
            .iter()
            .find(|it| it.backend == name)
            .unwrap_or_else(|| panic!("no backend {name:?}"));
        let missing = !required && !diagnosis.ok;
        Self {
            backend: name.into(),
            profile: None,
            capabilities: diagnosis.capabilities.clone(),
            missing,
        }
    }
}
