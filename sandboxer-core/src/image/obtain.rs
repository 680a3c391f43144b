//! Getting the image that a caller names: from the store, from a file, or from its registry.

use std::path::{Path, PathBuf};

use sandboxer_guest::error::Context;

use super::files::{self, Found};
use super::name::{Reference, Version};
use super::{Digest, Intake, Name, Store};
use crate::profile::{Pull, is_host_file};
use crate::task::blocking;
use crate::{Error, Progress, Result};

/// The name that an image from a file is to have.
enum Naming {
    /// A profile names the file itself.
    None,
    Given(Name),
    AsInFile,
}

/// Each of these needs the store to be [shared](Store::share).
impl Store {
    /// The image of a profile.
    pub async fn obtain(&self, image: &str, pull: Pull, intake: &Intake) -> Result<Digest> {
        let name = match Reference::parse(image)? {
            Reference::File(path, wanted) => {
                return self.add_file(path, wanted, Naming::None, intake).await;
            }
            Reference::Digest(digest) if self.has(&digest) => return Ok(digest),
            Reference::Digest(digest) => return Err(self.not_found(digest)),
            Reference::Name(name) => name,
        };
        let may_have_moved = pull == Pull::Always && matches!(name.version, Version::Tag(_));
        match self.named(&name)? {
            Some(digest) if !may_have_moved => Ok(digest),
            _ if pull == Pull::Never => Err(self
                .not_found(name)
                .with_hint("`sandboxer images pull` it, or set pull = \"missing\"")),
            _ => self.pull(name, may_have_moved, intake).await,
        }
    }

    /// The image that a Dockerfile or a compose file names, which may not be a file of the host.
    pub async fn obtain_named(&self, image: &str, pull: Pull, intake: &Intake) -> Result<Digest> {
        must_be_a_name(image)?;
        self.obtain(image, pull, intake).await
    }

    /// Asks the registry even if the image is here, and downloads what has changed.
    pub async fn pull_anew(&self, image: &str, intake: &Intake) -> Result<Digest> {
        match Reference::parse(image)? {
            Reference::Name(name) => self.pull(name, true, intake).await,
            _ => Err(Error::invalid(format!("{image:?} is no name in a registry"))
                .with_hint("`sandboxer images import` takes a file")),
        }
    }

    async fn pull(&self, name: Name, asks_anew: bool, intake: &Intake) -> Result<Digest> {
        let intake = intake.clone();
        let shown = name.to_string();
        // Of many creates that start together, one pulls and the others wait for it.
        let pulled = self.with_staging(Some(shown.clone()), move |store, staging| async move {
            if let Some(digest) = store.named(&name)?.filter(|_| !asks_anew) {
                return Ok(digest);
            }
            store.sweep_staging().await?;
            store.add(find(&name, &intake).await?, Some(&name), &staging, &intake).await
        });
        pulled.await.map_err(|error| error.because(&format!("cannot pull {shown}")))
    }

    /// Adds the image at a path, or at one written as in a profile. It gets `name`, or else its own.
    pub async fn import(&self, path: &Path, name: Option<&str>, intake: &Intake) -> Result<Digest> {
        let naming = name.map(Name::parse_tag).transpose()?.map_or(Naming::AsInFile, Naming::Given);
        match path.to_str().filter(|_| !path.exists()).map(Reference::parse) {
            Some(Ok(Reference::File(path, wanted))) => {
                self.add_file(path, wanted, naming, intake).await
            }
            _ => self.add_file(path.into(), None, naming, intake).await,
        }
    }

    /// Adds the image in a file, and gives it no name, whatever the file asks for.
    pub async fn import_unnamed(&self, path: &Path, intake: &Intake) -> Result<Digest> {
        self.add_file(path.into(), None, Naming::None, intake).await
    }

    async fn add_file(
        &self,
        path: PathBuf,
        wanted: Option<String>,
        naming: Naming,
        intake: &Intake,
    ) -> Result<Digest> {
        let path = std::path::absolute(&path).context(|| format!("cannot read {path:?}"))?;
        let subject = format!("{path:?}");
        let intake = intake.clone();
        let added = self.with_staging(Some(subject.clone()), |store, staging| async move {
            let (scratch, max_bytes) = (staging.clone(), intake.max_bytes);
            let opened = blocking(move |unwanted| {
                files::open(&path, wanted.as_deref(), &scratch, max_bytes, unwanted)
            });
            let Found { image, name } = opened.await?;
            if !store.has(&image.digest) {
                intake.listener.tell(Progress::Engine { step: "unpacking the image" });
                store.sweep_staging().await?;
            }
            let name = match naming {
                Naming::None => None,
                Naming::Given(name) => Some(name),
                Naming::AsInFile => name,
            };
            store.add(image, name.as_ref(), &staging, &intake).await
        });
        added.await.map_err(|error| error.because(&format!("cannot import {subject}")))
    }
}

/// Fails if we or an engine would read `image` from the host's files.
pub fn must_be_a_name(image: &str) -> Result<()> {
    if is_host_file(image) {
        let message = format!("{image:?}: this file cannot name a file of the host as an image");
        return Err(Error::invalid(message).with_hint("import it first"));
    }
    Reference::parse(image).map(drop)
}

#[cfg(feature = "registry")]
use super::registry::find;

#[cfg(not(feature = "registry"))]
async fn find(_name: &Name, _intake: &Intake) -> Result<super::ingest::Incoming> {
    let message = "this program was built without the feature `registry`";
    Err(Error::new(crate::ErrorCode::Unsupported, message)
        .with_hint("import the image from a file"))
}
