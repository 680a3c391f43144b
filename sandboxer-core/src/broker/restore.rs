//! Creating from a snapshot: which one is meant, and what that makes of the profile.

use std::path::Path;

use serde_json::json;

use super::selection;
use crate::backend::Capability;
use crate::image::Stack;
use crate::lifecycle::Manager;
use crate::profile::{Override, Profile, WorkspaceMode};
use crate::snapshot::{SnapshotRecord, SnapshotStorage, is_name};
use crate::{Error, ErrorCode, Result};

/// What a sandbox starts from, if that is not a repo.
#[derive(Clone)]
pub enum Restore {
    /// Frozen trees.
    Tree(SnapshotStorage),
    /// A snapshot of the backend's own kind.
    Saved(SnapshotStorage),
    /// An image that someone else has named as a snapshot. The profile has its id.
    Foreign,
}

/// How a request names its snapshot.
pub enum Reference {
    Name(String),
    /// One that a fork has just taken.
    SnapshotStorage(SnapshotStorage),
}

impl Manager {
    /// Finds a snapshot. Gives it, the profile for the new sandbox, and its record if it is ours.
    pub(super) async fn restore(
        &self,
        reference: Reference,
        project: &str,
        profile: Option<&Path>,
        mut overrides: Vec<Override>,
    ) -> Result<(Restore, Profile, Option<SnapshotRecord>)> {
        let storage = match reference {
            Reference::SnapshotStorage(storage) => storage,
            Reference::Name(name) => match self.names().find(&name, project).await {
                // The image of another project's label is no foreign one.
                Err(error)
                    if error.code() == ErrorCode::SnapshotNotFound
                        && is_name(&name)
                        && self.names().label_anywhere(&name)?.is_empty() =>
                {
                    let profile = self.foreign(&name, profile, overrides).await?.ok_or(error)?;
                    return Ok((Restore::Foreign, fit(profile)?, None));
                }
                storage => storage?,
            },
        };
        let record = storage.read()?;
        let holder = self.backend_of(&record.snapshot)?;
        // The files of a snapshot of the backend's own kind stay where they are.
        let workdir =
            holder.is_some_and(|it| it.capabilities().contains(&Capability::WorkspaceDir));
        let workdir = workdir.then(|| record.profile.workdir());
        let holder = holder.map(|backend| backend.name());
        if record.snapshot.is_layers() {
            let image = Stack::read(&storage.path())?.files.image;
            overrides.push(Override::Tables(json!({ "image": image })));
        }
        let load = |overrides| -> Result<Profile> {
            let mut loaded = match profile {
                Some(_) => self.load_profile(profile, overrides),
                None => {
                    record.profile.load(overrides, &self.backend_names(), |profile, capability| {
                        let name = selection::candidates(profile)[0];
                        let is_its_image = record.profile.is_for(name);
                        let backend = if is_its_image {
                            self.backend_with(name, profile)
                        } else {
                            self.backend(name)
                        };
                        backend.is_ok_and(|backend| backend.capabilities().contains(&capability))
                    })
                }
            }?;
            // A sync must leave out what the first copy did, whatever the new profile says.
            loaded.workspace.exclude.extend(record.profile.workspace_patterns("exclude"));
            if profile.is_none() {
                loaded.workspace.include.extend(record.profile.workspace_patterns("include"));
            }
            Ok(loaded)
        };
        let Some(holder) = holder else {
            return Ok((Restore::Tree(storage), fit(load(overrides)?)?, Some(record)));
        };

        let asked = load(overrides.clone())?.backend;
        if asked != "auto" && asked != holder {
            let kind = record.snapshot.kind;
            let message = format!("a {kind} snapshot restores only on {holder}, not on {asked}");
            let portable = if record.snapshot.is_layers() { "workspace" } else { "filesystem" };
            let hint = format!("restore it there, and take a snapshot of the kind `{portable}`");
            return Err(Error::new(ErrorCode::Unsupported, message).with_hint(hint));
        }
        overrides.push(Override::Tables(json!({ "backend": holder })));
        let mut profile = fit(load(overrides)?)?;
        if let Some(own) = workdir
            && profile.workspace.dir.get_or_insert(own.clone()) != &own
        {
            return Err(profile
                .mistake("workspace.dir", format!("the snapshot has its workspace in {own:?}")));
        }
        Ok((Restore::Saved(storage), profile, Some(record)))
    }

    /// A profile for the image that goes by `name` in an engine, if exactly one has it.
    async fn foreign(
        &self,
        name: &str,
        profile: Option<&Path>,
        overrides: Vec<Override>,
    ) -> Result<Option<Profile>> {
        let mut profile = self.load_profile(profile, overrides)?;
        let mut found = Vec::new();
        for backend in self.backends() {
            if ["auto", backend.name()].contains(&&*profile.backend)
                && let Some(store) = backend.snapshots()
                && let Some(image) = store.find(self.state(), &profile, name).await
            {
                found.push((backend.name(), image));
            }
        }
        match &found[..] {
            [] => Ok(None),
            [(backend, image)] => {
                profile.backend = backend.to_string();
                profile.image = Some(image.clone());
                Ok(Some(profile))
            }
            [(first, _), (second, _), ..] => {
                Err(Error::invalid(format!("both {first} and {second} have an image for {name:?}"))
                    .with_hint("name the backend"))
            }
        }
    }
}

/// Adapts a profile to a start from a snapshot, which has already been set up.
fn fit(mut profile: Profile) -> Result<Profile> {
    if profile.workspace.mode == WorkspaceMode::Bind {
        return Err(profile.mistake("workspace.mode", "a snapshot cannot be bound"));
    }
    profile.setup.clear();
    profile.network.setup_mode = None;
    Ok(profile)
}
