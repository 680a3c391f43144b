//! The verbs about this host and its configuration.

use std::path::{Path, PathBuf};

use clap::Subcommand;
use sandboxer_core::backend::Capability;
use sandboxer_core::embed::{WithOptions, profile_schema};
use sandboxer_core::options::DoctorOptions;
use sandboxer_core::{Diagnosis, Result};

use super::Context;
use super::install::{self, Installable};
use crate::terminal::{output, table};

#[derive(Subcommand)]
pub enum Verb {
    /// List the profiles, or check one and show it in full
    Profiles {
        /// A name or a path
        profile: Option<PathBuf>,
        /// Print TOML, also when piped
        #[arg(long, requires = "profile", conflicts_with = "json")]
        toml: bool,
        /// Print the JSON Schema of a profile, for an editor
        #[arg(long, conflicts_with = "profile")]
        schema: bool,
    },
    /// Try each backend, and say how to fix those that do not work
    Doctor {
        /// Try only this one
        backend: Option<String>,
    },
    /// Install what a backend needs with the system's package manager, after asking
    Install {
        backend: Installable,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
}

impl Verb {
    /// Returns the exit code.
    pub async fn run(self, cx: &Context) -> Result<u8> {
        match self {
            Self::Profiles { schema: true, .. } => {
                output::print(format!("{:#}\n", profile_schema()))?
            }
            Self::Profiles { profile: None, .. } => profiles(cx)?,
            Self::Profiles { profile: Some(reference), toml, .. } => profile(cx, &reference, toml)?,
            Self::Doctor { backend } => return doctor(cx, backend).await,
            Self::Install { backend, yes } => install::run(cx, backend, yes).await?,
        }
        Ok(0)
    }
}

/// Exits with 1 if the backend that was named does not work, or else if none that isolates does.
async fn doctor(cx: &Context, backend: Option<String>) -> Result<u8> {
    let is_named = backend.is_some();
    let diagnoses = cx.broker.doctor().with_options(DoctorOptions { backend }).await?;
    let isolates = |diagnosis: &Diagnosis| diagnosis.capabilities.contains(&Capability::Isolation);
    let rows = diagnoses.iter().flat_map(|diagnosis| {
        let (verdict, note) = match &diagnosis.error {
            Some(error) => ("no", error.message()),
            None if isolates(diagnosis) => ("yes", ""),
            None => ("yes", "no isolation; needs --allow-unisolated"),
        };
        let fix = diagnosis.error.as_ref().and_then(|error| error.hint());
        let more =
            fix.map(|hint| format!("fix: {hint}")).into_iter().chain(diagnosis.warnings.clone());
        let fix = more.map(|line| [String::new(), String::new(), line]);
        [[diagnosis.backend.clone(), verdict.into(), note.into()]].into_iter().chain(fix)
    });
    cx.output.show(&diagnoses, || table::rows(["BACKEND", "WORKS", "NOTE"], rows))?;
    let works = diagnoses.iter().any(|it| it.ok && (is_named || isolates(it)));
    Ok(if works { 0 } else { 1 })
}

fn profiles(cx: &Context) -> Result<()> {
    let profiles = cx.broker.profiles();
    let rows = profiles.iter().map(|profile| {
        [
            profile.name.clone(),
            profile.path.as_ref().map_or("(built in)".into(), |path| path.display().to_string()),
        ]
    });
    cx.output.show(&profiles, || table::rows(["NAME", "FILE"], rows))
}

fn profile(cx: &Context, reference: &Path, toml: bool) -> Result<()> {
    let profile = cx.broker.profile(reference)?;
    if toml {
        output::print(profile.to_toml())
    } else {
        cx.output.show(&profile, || profile.to_toml())
    }
}
