//! Making what a group's services have mounted.
//!
//! Nothing of the host's is mounted: an image's users are strangers to the caller's files, and a workload could
//! leave there what the host later runs. A bind is a copy.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use sandboxer_guest::error::Context as _;
use sandboxer_guest::layer::Placement;
use sandboxer_guest::plan::launch::{Volume, VolumeSource};

use super::images::ServiceImage;
use super::mounts::{Content, Mount, Source};
use super::spec::Spec;
use crate::build::{Context, Wanted};
use crate::image::{Intake, Store, VolumeFolder};
use crate::profile::{Profile, excludes};
use crate::state::GroupFolder;
use crate::{Error, ErrorCode, Result};

/// How one service gets its mounts.
#[derive(Default)]
pub struct Storage {
    pub volumes: Vec<Volume>,
    /// The volumes that are plain folders of its own root, so that snapshots and forks have them.
    pub folders: Vec<String>,
    /// A bind at its working directory that no other service has. That is its repo, with diffs and `apply`.
    pub repo: Option<PathBuf>,
    /// The copies of the host's folders that are to be its user's.
    pub owned: Vec<String>,
}

pub struct Volumes<'a> {
    pub spec: &'a Spec,
    pub images: &'a [ServiceImage],
    pub profile: &'a Profile,
    pub group: &'a GroupFolder,
    pub store: &'a Store,
    pub intake: &'a Intake,
}

/// What has been made so far, and what is to be said of it.
#[derive(Default)]
struct Made<'a> {
    sources: Vec<(&'a Source, VolumeSource)>,
    with_owner: Vec<&'a Source>,
    written_copies: BTreeSet<&'a Path>,
    withheld: Vec<PathBuf>,
    omitted: Vec<String>,
}

impl<'a> Volumes<'a> {
    /// Gives the storage of each service, and warnings.
    pub async fn make(&self) -> Result<(Vec<Storage>, Vec<String>)> {
        let (mut all, mut made) = (Vec::new(), Made::default());
        for (service, image) in self.spec.services.iter().zip(self.images) {
            let mut storage = Storage::default();
            for mount in &service.mounts {
                self.add(mount, image, &mut storage, &mut made).await?;
            }
            all.push(storage);
        }
        Ok((all, made.warnings()))
    }

    async fn add(
        &self,
        mount: &'a Mount,
        image: &ServiceImage,
        storage: &mut Storage,
        made: &mut Made<'a>,
    ) -> Result<()> {
        let Mount { target, source, is_writable, copies_image } = mount;
        let is_covered =
            storage.volumes.iter().any(|outer| Path::new(target).starts_with(&outer.target));
        let is_own = *is_writable && !is_covered && self.users_of(source).count() == 1;
        match source {
            Source::Volume(_) if is_own && *copies_image => {
                storage.folders.push(target.clone());
                return Ok(());
            }
            Source::Bind(path) if is_own && path.is_dir() && image.workdir == Path::new(target) => {
                storage.repo = Some(path.clone());
                return Ok(());
            }
            Source::Bind(path) if *is_writable => {
                made.written_copies.insert(path);
                if !image.runs_as_root && !path.is_file() && !made.with_owner.contains(&source) {
                    made.with_owner.push(source);
                    storage.owned.push(target.clone());
                }
            }
            _ => {}
        }
        let known = made.sources.iter().find(|(known, _)| *known == source);
        let found = match known {
            Some((_, found)) => found.clone(),
            None => {
                let new = self.make_source(source, made).await?;
                made.sources.push((source, new.clone()));
                new
            }
        };
        storage.volumes.push(Volume {
            source: found,
            target: target.clone(),
            is_writable: *is_writable,
        });
        Ok(())
    }

    fn users_of(
        &self,
        source: &'a Source,
    ) -> impl Iterator<Item = (&'a Mount, &'a ServiceImage)> + use<'a> {
        let services = self.spec.services.iter().zip(self.images);
        let mounts = services
            .flat_map(|(service, image)| service.mounts.iter().map(move |mount| (mount, image)));
        mounts.filter(move |(mount, _)| mount.source == *source)
    }

    async fn make_source(&self, source: &'a Source, made: &mut Made<'a>) -> Result<VolumeSource> {
        if let Source::Tmpfs { size, mode } = *source {
            let size = size.unwrap_or_else(|| self.profile.limits.shm_or_default());
            return Ok(VolumeSource::Tmpfs { size, mode });
        }
        let volume =
            VolumeFolder::at(self.store, self.group.volume(made.sources.len()), &self.intake.ids)?;
        match source {
            Source::Bind(path) if !path.exists() => volume.leave_empty(None, 0o755).await?,
            Source::Bind(path) => self.copy(path, Placement::default(), &volume, made).await?,
            Source::File { content, owner, mode } => {
                let placement = Placement {
                    owner: Some(owner.clone()),
                    mode: Some(*mode),
                    ..Placement::default()
                };
                match content {
                    Content::Path(path) => self.copy(path, placement, &volume, made).await?,
                    Content::Text(text) => {
                        let wanted =
                            Wanted::Text { name: "content".into(), text: text.to_string() };
                        fill(
                            &volume,
                            &Context::of(self.group.path(), "", None)?,
                            wanted,
                            placement,
                        )
                        .await?;
                    }
                }
            }
            _ => made.omitted.extend(self.fill_from_images(source, &volume).await?),
        }
        Ok(volume.source())
    }

    /// A file that is named is copied whatever it is. The credentials in a folder stay behind.
    async fn copy(
        &self,
        path: &Path,
        placement: Placement,
        volume: &VolumeFolder,
        made: &mut Made<'_>,
    ) -> Result<()> {
        let real = path.canonicalize().context(|| format!("cannot read {path:?}"))?;
        let (context, pattern) = match real.is_dir() {
            true => (
                Context::of(&real, "", excludes(&self.profile.workspace.include).ok())?,
                ".".into(),
            ),
            false => {
                let name = real.file_name().unwrap_or_default().to_string_lossy();
                (Context::of(&real.with_file_name(""), "", None)?, Wanted::literal(&name))
            }
        };
        made.omitted.extend(fill(volume, &context, Wanted::Pattern(pattern), placement).await?);
        made.withheld.extend(context.withheld().iter().map(|name| path.join(name)));
        match volume.is_filled() {
            true => Ok(()),
            false => Err(Error::new(
                ErrorCode::NotAFile,
                format!("cannot mount {path:?}: it is no file and no folder"),
            )),
        }
    }

    /// As in Docker, a volume starts with what the first image that has anything has there.
    async fn fill_from_images(
        &self,
        source: &'a Source,
        volume: &VolumeFolder,
    ) -> Result<Vec<String>> {
        let users: Vec<_> = self.users_of(source).collect();
        let mut best = None;
        for (mount, image) in users {
            if !mount.copies_image || matches!(best, Some((_, 2..))) {
                continue;
            }
            let (tar, entries) = volume
                .select_from(&image.digest, Wanted::literal(&mount.target), self.intake)
                .await?;
            // An empty folder still gives its owner and its mode.
            if entries > best.as_ref().map_or(0, |(_, most)| *most) {
                best = Some((tar, entries));
            }
        }
        match best {
            Some((tar, _)) => volume.fill(&tar, Placement::default()).await,
            None => volume.leave_empty(None, 0o755).await.map(|()| Vec::new()),
        }
    }
}

/// Gives what was left out.
async fn fill(
    volume: &VolumeFolder,
    context: &Context,
    wanted: Wanted,
    placement: Placement,
) -> Result<Vec<String>> {
    let mut packed = context.pack(&[wanted], false, Some(volume.scratch()?)).await?;
    if let Some((tar, _)) = packed.tars.pop() {
        packed.omitted.extend(volume.fill(&tar, placement).await?);
    }
    Ok(packed.omitted)
}

impl Made<'_> {
    fn warnings(self) -> Vec<String> {
        let Self { written_copies, withheld, omitted, .. } = self;
        let mut warnings = Vec::new();
        if !written_copies.is_empty() {
            warnings.push(format!(
                "the services have a copy of each of {written_copies:?}: what they write there stays in the group, and `download` brings it"
            ));
        }
        if !withheld.is_empty() {
            warnings.push(format!("the credentials {withheld:?} are not mounted; workspace.include brings those that it lists"));
        }
        if !omitted.is_empty() {
            warnings.push(format!("sockets and devices are not copied: {omitted:?}"));
        }
        warnings
    }
}
