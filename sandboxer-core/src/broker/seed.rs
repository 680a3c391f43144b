//! Creating from a snapshot: which one is meant, and what that makes of the profile.

use std::path::Path;

use serde_json::json;

use super::{Broker, selection};
use crate::backend::Estate;
use crate::profile::{Override, Profile, WorkspaceMode};
use crate::snapshot::{Slot, SlotRecord, is_name};
use crate::{Error, ErrorCode, Result, SnapKind};

/// What a sandbox starts from, if that is not a repo.
#[derive(Clone)]
pub enum Seed {
    /// Frozen trees.
    Tree(Slot),
    /// A snapshot of the backend's own kind.
    Saved(Slot),
    /// An image that someone else has named as a snapshot. The profile has its id.
    Foreign,
}

/// How a request names its snapshot.
pub enum Reference {
    Name(String),
    /// One that a fork has just taken.
    Slot(Slot),
}

impl Broker {
    /// The seed, the profile to grow it with, and its record if it is ours.
    pub(super) async fn seed(
        &self,
        reference: Reference,
        project: &str,
        profile: Option<&Path>,
        mut overrides: Vec<Override>,
    ) -> Result<(Seed, Profile, Option<SlotRecord>)> {
        let slot = match reference {
            Reference::Slot(slot) => slot,
            Reference::Name(name) => match self.names().find(&name, project).await {
                // The image of another project's label is no foreign one.
                Err(error)
                    if error.code() == ErrorCode::SnapshotNotFound
                        && is_name(&name)
                        && self.names().label_anywhere(&name)?.is_empty() =>
                {
                    let profile = self.foreign(&name, profile, overrides).await?.ok_or(error)?;
                    return Ok((Seed::Foreign, fit(profile)?, None));
                }
                slot => slot?,
            },
        };
        let record = slot.read()?;
        let keeper = self.keeper_of(&record.snapshot)?.map(|backend| backend.name());
        let load = |overrides| match profile {
            Some(_) => self.load_profile(profile, overrides),
            None => {
                record.heritage.load(overrides, &self.backend_names(), |profile, capability| {
                    let backend = self.backend(selection::candidates(profile)[0]);
                    backend.is_ok_and(|backend| backend.capabilities().contains(&capability))
                })
            }
        };
        let Some(keeper) = keeper else {
            return Ok((Seed::Tree(slot), fit(load(overrides)?)?, Some(record)));
        };

        let asked = load(overrides.clone())?.backend;
        if asked != "auto" && asked != keeper {
            let message = format!(
                "a {} snapshot restores only on {keeper}, not on {asked}",
                record.snapshot.kind
            );
            let hint = format!(
                "restore it there, and take a snapshot of the kind `{}`",
                SnapKind::Filesystem
            );
            return Err(Error::new(ErrorCode::Unsupported, message).with_hint(hint));
        }
        overrides.push(Override::Tables(json!({ "backend": keeper })));
        Ok((Seed::Saved(slot), fit(load(overrides)?)?, Some(record)))
    }

    /// A profile for the image that goes by `name` in an engine, if exactly one has it.
    async fn foreign(
        &self,
        name: &str,
        profile: Option<&Path>,
        overrides: Vec<Override>,
    ) -> Result<Option<Profile>> {
        let (mut profile, estate) =
            (self.load_profile(profile, overrides)?, Estate(self.state().clone()));
        let mut found = Vec::new();
        for backend in self
            .0
            .backends
            .iter()
            .filter(|backend| ["auto", backend.name()].contains(&&*profile.backend))
        {
            if let Some(archive) = backend.archive() {
                found.extend(
                    archive
                        .find(&estate, &profile, name)
                        .await
                        .map(|image| (backend.name(), image)),
                );
            }
        }
        match &found[..] {
            [] => Ok(None),
            [(backend, image)] => {
                (profile.backend, profile.image) = (backend.to_string(), Some(image.clone()));
                Ok(Some(profile))
            }
            [(first, _), (second, _), ..] => {
                Err(Error::invalid(format!("both {first} and {second} have an image for {name:?}"))
                    .with_hint("name the backend"))
            }
        }
    }
}

fn fit(mut profile: Profile) -> Result<Profile> {
    if profile.workspace.mode == WorkspaceMode::Bind {
        return Err(profile.mistake("workspace.mode", "a snapshot cannot be bound"));
    }
    profile.setup.clear();
    profile.network.setup_mode = None;
    Ok(profile)
}
