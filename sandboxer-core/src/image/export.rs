//! Making an image of a snapshot's layers, and writing an image to a file.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use sandboxer_guest::error::Context;
use sandboxer_guest::plan::WORKDIR;
use sandboxer_guest::plan::layers::{Layers, Task};
use serde_json::{Value, json};

use super::compression::expand;
use super::config::{self, Config};
use super::files::OneFile;
use super::ingest::Incoming;
use super::name::Version;
use super::saved::archive;
use super::store::TREE;
use super::{AUTHOR, Digest, Image, ImageScreen, Intake, LIMIT, Name, Stack, Store, damaged};
use crate::task::{Abandoned, blocking, blocking_until, settle};
use crate::{Error, ErrorCode, Result, Timestamp};

/// What a new image has besides its files.
pub(crate) struct Commit {
    pub name: Name,
    pub workdir: PathBuf,
    pub user: Option<String>,
}

/// An image with a stack's saved layers as one more.
struct Flattened {
    config: Value,
    /// That layer's tar, if there are any.
    tar: Option<PathBuf>,
    omits: Vec<String>,
}

fn incoming(config: &Value, tar: Option<PathBuf>) -> Incoming {
    let config = config.to_string().into_bytes();
    Incoming {
        digest: Digest::of(&config),
        config,
        source: Box::new(OneFile(tar.unwrap_or_default())),
    }
}

impl Store {
    /// Adds the files of `stack` as an image with no name, for other ids than its own. The store must be shared.
    pub async fn add_unnamed(&self, stack: Stack, intake: Intake) -> Result<Digest> {
        self.with_staging(None, |store, staging| async move {
            let Flattened { config, tar, .. } = store.flatten(&stack, &staging).await?;
            store.add(incoming(&config, tar), None, &staging, &intake).await
        })
        .await
    }

    /// Adds the files of `stack` as an image.
    pub async fn commit(&self, stack: Stack, commit: Commit, intake: Intake) -> Result<Image> {
        let _shared = self.share().await?;
        self.with_staging(None, |store, staging| async move {
            let Flattened { mut config, tar, omits } = store.flatten(&stack, &staging).await?;
            if !config["config"].is_object() {
                config["config"] = json!({});
            }
            config["config"]["WorkingDir"] = json!(commit.workdir);
            if let Some(user) = commit.user {
                config["config"]["User"] = user.into();
            }
            let image = incoming(&config, tar);
            let mut image =
                store.describe(&store.add(image, Some(&commit.name), &staging, &intake).await?)?;
            image.omits.extend(omits);
            Ok(image)
        })
        .await
    }

    /// Writes the files of `stack` to a new file, as `docker save` would.
    pub async fn save_stack(&self, stack: Stack, to: PathBuf) -> Result<()> {
        self.with_staging(None, |store, staging| async move {
            let Flattened { config, tar, .. } = store.flatten(&stack, &staging).await?;
            blocking(move |unwanted| {
                let file = File::create_new(&to).context(|| format!("cannot write {to:?}"))?;
                store.save(config, tar, &[], &file, unwanted)
            })
            .await
        })
        .await
    }

    async fn flatten(&self, stack: &Stack, staging: &Path) -> Result<Flattened> {
        let mut config: Value =
            config::parse(&self.config_bytes(&stack.files.image)?, "configuration")?;
        if stack.files.saved.is_empty() {
            return Ok(Flattened { config, tar: None, omits: Vec::new() });
        }
        let tar = staging.join("layer");
        let trees =
            stack.saved(self).iter().map(|layer| self.relative(&layer.join(TREE))).collect();
        let from = Layers { trees, keeps_marks: stack.is_overlay, only: None };
        let task = Task::Pack { from, to: self.relative(&tar), limit: LIMIT };
        let omits = self.run(&stack.ids, task, None).await?.omitted;
        let packed = tar.clone();
        let (diff_id, _) =
            blocking(move |unwanted| expand(&packed, u64::MAX, unwanted, |_| Ok(()))).await?;

        let now = Timestamp::now();
        let step = json!({ "created": now, "author": AUTHOR, "created_by": "sandboxer commit" });
        config["created"] = json!(now);
        for (pointer, new) in [(&["rootfs", "diff_ids"][..], json!(diff_id)), (&["history"], step)]
        {
            let list = pointer.iter().fold(&mut config, |value, key| &mut value[key]);
            match list {
                // With no overlay, the new layer has the whole filesystem.
                Value::Array(items) if stack.is_overlay => items.push(new),
                _ => *list = json!([new]),
            }
        }
        Ok(Flattened { config, tar: Some(tar), omits })
    }

    /// Writes an image to a file that appears whole or not at all. Unless `with_secrets`, the layers that
    /// sandboxes have committed are without their credentials.
    pub async fn export(&self, typed: &str, to: PathBuf, with_secrets: bool) -> Result<Image> {
        let shared = self.share().await?;
        let (digest, name) = self.find(typed)?;
        let mut image = self.describe(&digest)?;
        let name = name.filter(|name| matches!(name.version, Version::Tag(_)));
        let tags = Vec::from_iter(name.map(|name| name.to_string()));
        let store = self.clone();
        let write = move |unwanted: &AtomicBool| {
            let _shared = shared;
            let action = || format!("cannot write {to:?}");
            if to.symlink_metadata().is_ok_and(|found| !found.is_file()) {
                let message =
                    format!("{}: something that is not a regular file is there", action());
                return Err(Error::new(ErrorCode::NotAFile, message));
            }
            let folder = to.with_file_name(".");
            folder.metadata().context(action)?;
            let file = tempfile::Builder::new()
                .prefix(".sandboxer-")
                .tempfile_in(folder)
                .context(action)?;
            let config: Value = config::parse(&store.config_bytes(&digest)?, "configuration")?;
            let mut history = config["history"].as_array().into_iter().flatten();
            let has_work = history.any(|step| step["author"] == AUTHOR);
            let workdir = PathBuf::from(config["config"]["WorkingDir"].as_str().unwrap_or(WORKDIR));
            store.save(config, None, &tags, file.as_file(), unwanted)?;
            if has_work && !with_secrets {
                image.withheld =
                    ImageScreen::open(file.path(), &workdir, None)?.rewrite(unwanted)?;
            }
            crate::state::sync(file.path())
                .and_then(|()| fs::rename(file.path(), &to))
                .context(action)?;
            Ok(image)
        };
        // Settled, so that a cancel leaves no temporary file.
        settle(Abandoned::default(), |cancel| async move { blocking_until(&cancel, write).await })
            .await
    }

    /// Writes an image to a new file, for an engine to load under the name `tag`.
    pub async fn write_archive(&self, digest: &Digest, tag: String, to: PathBuf) -> Result<()> {
        let (store, config) = (self.clone(), self.full_config(digest)?);
        blocking(move |unwanted| {
            let file = File::create_new(&to).context(|| format!("cannot write {to:?}"))?;
            store.save(config, None, &[tag], &file, unwanted)
        })
        .await
    }

    /// Writes an archive. `last` is the tar of the top layer, if that is not in the store.
    fn save(
        &self,
        config: Value,
        last: Option<PathBuf>,
        tags: &[String],
        to: &File,
        unwanted: &AtomicBool,
    ) -> Result<()> {
        let action = || "cannot write the image";
        let parsed: Config = serde_json::from_value(config.clone()).map_err(damaged)?;
        let mut blobs: Vec<_> =
            parsed.diff_ids().iter().map(|diff_id| self.blob(diff_id)).collect();
        if let Some((last, blob)) = last.zip(blobs.last_mut()) {
            *blob = last;
        }
        let mut archive = tar::Builder::new(to);
        for (index, (blob, diff_id)) in blobs.iter().zip(parsed.diff_ids()).enumerate() {
            let mut header = archive::header(0);
            let mut member =
                archive.append_writer(&mut header, archive::layer_name(index)).context(action)?;
            if expand(blob, u64::MAX, unwanted, |piece| member.write_all(piece))?.0 != *diff_id {
                return Err(damaged(format_args!("{blob:?} has changed since it was stored")));
            }
            member.finish().context(action)?;
        }
        Ok(archive::finish(archive, config, blobs.len(), tags).context(action)?)
    }
}
