//! The images that the `namespace` backend runs. An engine keeps its own.

use std::path::{Path, PathBuf};

use sandboxer_guest::error::Context;

use super::Broker;
use crate::apply::refuse_sandbox_links;
use crate::image::{Intake, Store};
use crate::model::Listener;
use crate::task::blocking;
use crate::{Image, Progress, Result};

/// A pull, from [`Broker::pull_image`]. Await it.
#[must_use = "nothing happens until it is awaited"]
pub struct PullImage<'a> {
    broker: &'a Broker,
    name: String,
    max_bytes: Option<u64>,
    listener: Listener,
}

/// An import, from [`Broker::import_image`]. Await it.
#[must_use = "nothing happens until it is awaited"]
pub struct ImportImage<'a> {
    broker: &'a Broker,
    path: PathBuf,
    name: Option<String>,
    max_bytes: Option<u64>,
    listener: Listener,
}

/// An export, from [`Broker::export_image`]. Await it.
#[must_use = "nothing happens until it is awaited"]
pub struct ExportImage<'a> {
    broker: &'a Broker,
    name: String,
    path: PathBuf,
    with_secrets: bool,
}

/// A prune, from [`Broker::prune_images`]. Await it.
#[must_use = "nothing happens until it is awaited"]
pub struct PruneImages<'a> {
    broker: &'a Broker,
    dry_run: bool,
}

impl Broker {
    /// Every image in the state directory, oldest first.
    pub async fn images(&self) -> Result<Vec<Image>> {
        let store = self.store();
        blocking(move |_| store.list()).await
    }

    /// Fetches an image from its registry, or from a mirror of that. Only the layers that are not here are
    /// downloaded. A pull that fails or is cancelled changes nothing.
    pub fn pull_image(&self, name: impl AsRef<str>) -> PullImage<'_> {
        PullImage {
            broker: self,
            name: name.as_ref().into(),
            max_bytes: None,
            listener: Listener::default(),
        }
    }

    /// Adds the image in an OCI layout or its tar, in a file from `docker save`, or in the tar of a root
    /// filesystem. It runs nothing, and a file that is refused changes nothing.
    pub fn import_image(&self, path: impl AsRef<Path>) -> ImportImage<'_> {
        ImportImage {
            broker: self,
            path: path.as_ref().into(),
            name: None,
            max_bytes: None,
            listener: Listener::default(),
        }
    }

    /// Writes an image to a file that `docker load` takes, which appears whole or not at all. Credentials are
    /// left out of what was committed, and the result's [`withheld`](Image::withheld) names them.
    pub fn export_image(&self, name: impl AsRef<str>, path: impl AsRef<Path>) -> ExportImage<'_> {
        ExportImage {
            broker: self,
            name: name.as_ref().into(),
            path: path.as_ref().into(),
            with_secrets: false,
        }
    }

    /// Takes a name from an image, or given its digest all of them. The image goes with its last name. If
    /// sandboxes or snapshots rest on it, they are not affected, and it stays until a prune after their end.
    pub async fn delete_image(&self, name: impl AsRef<str>) -> Result<()> {
        self.store().delete(name.as_ref()).await
    }

    /// Removes the images that have no name, and that no sandbox or snapshot rests on. Gives those.
    pub fn prune_images(&self) -> PruneImages<'_> {
        PruneImages { broker: self, dry_run: false }
    }

    fn store(&self) -> Store {
        self.manager.images()
    }
}

impl PullImage<'_> {
    /// Fails with `too_large` once it has expanded to this much. The default is 64 GiB.
    pub fn max_bytes(self, max_bytes: u64) -> Self {
        Self { max_bytes: Some(max_bytes), ..self }
    }

    /// Reports the download as it goes.
    pub fn on_progress(self, callback: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { listener: Listener::new(callback), ..self }
    }

    #[tracing::instrument(name = "pull_image", skip_all)]
    async fn send(self) -> Result<Image> {
        let store = self.broker.store();
        let _shared = store.share().await?;
        store.describe(
            &store.pull_anew(&self.name, &Intake::new(self.max_bytes, self.listener)?).await?,
        )
    }
}

crate::task::awaitable!(PullImage => Image);

impl ImportImage<'_> {
    /// Gives it this name, and not the one in the file. An image that had the name stays, under its digest.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Fails with `too_large` once it has expanded to this much. The default is 64 GiB.
    pub fn max_bytes(self, max_bytes: u64) -> Self {
        Self { max_bytes: Some(max_bytes), ..self }
    }

    /// Reports the work as it goes.
    pub fn on_progress(self, callback: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { listener: Listener::new(callback), ..self }
    }

    #[tracing::instrument(name = "import_image", skip_all)]
    async fn send(self) -> Result<Image> {
        refuse_sandbox_links(&self.path)?;
        let store = self.broker.store();
        let intake = Intake::new(self.max_bytes, self.listener)?;
        let _shared = store.share().await?;
        store.describe(&store.import(&self.path, self.name.as_deref(), &intake).await?)
    }
}

crate::task::awaitable!(ImportImage => Image);

impl ExportImage<'_> {
    /// Also exports the files of credentials that were committed, and the secrets in git's config.
    pub fn with_secrets(self, with_secrets: bool) -> Self {
        Self { with_secrets, ..self }
    }

    #[tracing::instrument(name = "export_image", skip_all)]
    async fn send(self) -> Result<Image> {
        let path =
            std::path::absolute(&self.path).context(|| format!("cannot write {:?}", self.path))?;
        refuse_sandbox_links(&path)?;
        self.broker.store().export(&self.name, path, self.with_secrets).await
    }
}

crate::task::awaitable!(ExportImage => Image);

impl PruneImages<'_> {
    /// Only says what would be removed.
    pub fn dry_run(self, dry_run: bool) -> Self {
        Self { dry_run, ..self }
    }

    #[tracing::instrument(name = "prune_images", skip_all)]
    async fn send(self) -> Result<Vec<Image>> {
        self.broker.store().prune(self.dry_run).await
    }
}

crate::task::awaitable!(PruneImages => Vec<Image>);
