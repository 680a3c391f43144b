//! Pulling from a registry, or from its mirrors.

mod endpoint;
mod failure;
mod login;
mod settings;

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use async_trait::async_trait;
use endpoint::Endpoint;
use sandboxer_guest::error::Context;
use tokio::sync::OnceCell;

use super::compression::too_large;
use super::config::{self, Config, Descriptor, MAX_DOCUMENT, Manifest};
use super::files::MAX_INDEXES;
use super::ingest::{Incoming, Source};
use super::name::Version;
use super::{Digest, Intake, Name, damaged};
use crate::model::Listener;
use crate::{Error, ErrorCode, Progress, Result};

/// The places that may have an image: its registry's mirrors, and last the registry.
struct Places {
    name: Name,
    /// Each is connected to when it is first needed.
    all: Vec<(settings::Place, OnceCell<Endpoint>)>,
}

impl Places {
    /// Tries `request` at each place in turn. If all fail, the error is the registry's own.
    async fn first<'a, T, F>(&'a self, request: impl Fn(&'a Endpoint) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut mirrors = String::new();
        for (index, (place, endpoint)) in self.all.iter().enumerate() {
            let answer =
                match endpoint.get_or_try_init(|| Endpoint::connect(place, &self.name)).await {
                    Ok(endpoint) => request(endpoint).await,
                    Err(error) => Err(error),
                };
            match answer {
                Err(error) if error.code() == ErrorCode::NoSpace => return Err(error),
                Err(error) if index + 1 < self.all.len() => {
                    mirrors += &format!("; its mirror failed too: {error}")
                }
                Err(error) => {
                    let code = error.code();
                    return Err(error.reword(code, |cause| format!("{cause}{mirrors}")));
                }
                answer => return answer,
            }
        }
        Err(Error::new(ErrorCode::Internal, "no registry was tried"))
    }

    async fn manifest(&self, version: &Version) -> Result<(Digest, Manifest)> {
        self.first(|endpoint| async move {
            let bytes = endpoint.manifest(version).await?;
            let digest = Digest::of(&bytes);
            match version {
                Version::Digest(wanted) if *wanted != digest => {
                    Err(damaged(format_args!("the manifest {wanted} has the digest {digest}")))
                }
                _ => Ok((digest, config::parse(&bytes, "manifest")?)),
            }
        })
        .await
    }

    async fn config(&self, blob: &Descriptor) -> Result<Vec<u8>> {
        if blob.size > MAX_DOCUMENT {
            return Err(damaged("its configuration is larger than 16MiB"));
        }
        self.first(|endpoint| async move {
            let mut bytes = Vec::new();
            let take = |offset, piece: &[u8]| {
                bytes.truncate(offset as usize);
                bytes.extend(piece);
                Ok(())
            };
            endpoint.blob(blob, take).await.map(|()| bytes)
        })
        .await
    }
}

/// Reads what the registry says of an image. Its layers are fetched when they are asked for.
pub async fn find(name: &Name, intake: &Intake) -> Result<Incoming> {
    let shown = name.to_string();
    intake.listener.tell(Progress::Pulling { image: &shown, status: "", bytes: 0, total: 0 });
    let all = settings::places(&name.registry)?.into_iter().map(|place| (place, OnceCell::new()));
    let places = Places { name: name.clone(), all: all.collect() };
    let (digest, mut manifest) = places.manifest(&name.version).await?;
    for _ in 0..MAX_INDEXES {
        let Some(config) = &manifest.config else {
            let version = Version::Digest(manifest.for_this_machine()?.digest.clone());
            (_, manifest) = places.manifest(&version).await?;
            continue;
        };
        let config = places.config(config).await?;
        let layers = manifest.layers;
        if config::parse::<Config>(&config, "configuration")?.diff_ids().len() != layers.len() {
            return Err(damaged(
                "its manifest and its configuration differ in the number of layers",
            ));
        }
        let total = layers.iter().map(|layer| layer.size).fold(0, u64::saturating_add);
        if total > intake.max_bytes {
            return Err(too_large(intake.max_bytes));
        }
        let done = layers.iter().map(|_| AtomicU64::new(0)).collect();
        let source =
            Download { places, layers, shown, done, total, listener: intake.listener.clone() };
        return Ok(Incoming { digest, config, source: Box::new(source) });
    }
    Err(damaged("its indexes nest too deep"))
}

struct Download {
    places: Places,
    layers: Vec<Descriptor>,
    shown: String,
    /// How much of each layer is here.
    done: Vec<AtomicU64>,
    total: u64,
    listener: Listener,
}

impl Download {
    fn report(&self, index: usize, done: u64) {
        self.done[index].store(done, Ordering::Relaxed);
        let bytes = self.done.iter().map(|done| done.load(Ordering::Relaxed)).sum();
        let status = if bytes < self.total { "downloading" } else { "unpacking" };
        self.listener.tell(Progress::Pulling {
            image: &self.shown,
            status,
            bytes,
            total: self.total,
        });
    }
}

#[async_trait]
impl Source for Download {
    async fn fetch(&self, index: usize, to: &Path) -> Result<()> {
        let action = || "cannot store a layer";
        self.places
            .first(|endpoint| async move {
                let mut file = File::create(to).context(action)?;
                let take = |offset, piece: &[u8]| {
                    if offset == 0 {
                        file = File::create(to).context(action)?;
                    }
                    file.write_all(piece).context(action)?;
                    self.report(index, offset + piece.len() as u64);
                    Ok(())
                };
                endpoint.blob(&self.layers[index], take).await
            })
            .await
    }

    fn skip(&self, index: usize) {
        self.report(index, self.layers[index].size);
    }
}
