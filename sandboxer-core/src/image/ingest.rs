//! Adding an image to the store: its layers are fetched side by side, and checked and unpacked in order.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use futures_util::StreamExt;
use rustix::net::SendFlags;
use sandboxer_guest::error::Context;
use sandboxer_guest::layer::{Amount, Report};
use sandboxer_guest::plan::ids::IdMap;
use sandboxer_guest::plan::layers::{RootFs, Task};
use tokio::sync::mpsc;

use super::compression::{expand, too_large};
use super::config::{self, Config};
use super::helper::make_tree;
use super::store::{
    CONFIG, ImageRecord, LAYERS, LayerRecord, RECORD, TREE, key_of, make_folder, write_json,
};
use super::{Digest, LIMIT, Name, Store, VERSION, damaged};
use crate::host::ids;
use crate::model::Listener;
use crate::profile::IdsChoice;
use crate::state::{self, Durability};
use crate::task::blocking;
use crate::{Error, ErrorCode, Result, Timestamp};

const PARALLEL_FETCHES: usize = 4;

/// How images are taken in.
#[derive(Clone)]
pub(crate) struct Intake {
    /// The ids that they are unpacked for.
    pub ids: IdMap,
    pub max_bytes: u64,
    pub listener: Listener,
}

impl Intake {
    /// For the ids that a profile has by default.
    pub fn new(max_bytes: Option<u64>, listener: Listener) -> Result<Self> {
        Ok(Self::for_choice(IdsChoice::Auto, listener)?.at_most(max_bytes))
    }

    /// For the ids that a profile asks for.
    pub fn for_choice(choice: IdsChoice, listener: Listener) -> Result<Self> {
        Ok(Self::with_ids(ids::chosen(choice)?, listener))
    }

    pub fn with_ids(ids: IdMap, listener: Listener) -> Self {
        Self { ids, max_bytes: LIMIT.bytes, listener }
    }

    fn at_most(self, max_bytes: Option<u64>) -> Self {
        Self { max_bytes: max_bytes.unwrap_or(self.max_bytes), ..self }
    }
}

/// Where the layers of a new image come from.
#[async_trait]
pub trait Source: Send + Sync {
    /// Writes a layer, compressed or not, to a new file.
    async fn fetch(&self, index: usize, to: &Path) -> Result<()>;

    /// Hears that a layer is here already.
    fn skip(&self, _index: usize) {}
}

/// An image that is not in the store yet.
pub struct Incoming {
    pub digest: Digest,
    pub config: Vec<u8>,
    pub source: Box<dyn Source>,
}

/// An image's layers, unpacked.
pub struct Unpacked {
    /// Their keys, bottom first. With no overlay, one layer has all of the image.
    pub keys: Vec<String>,
    pub is_overlay: bool,
}

/// The name of each stack of layers that an image starts with. A layer's folder depends on those below.
pub fn chains(diff_ids: &[Digest]) -> Vec<String> {
    let extend = |chain: &mut String, diff_id: &Digest| {
        *chain = key_of(&format!("{chain}{diff_id}"));
        Some(chain.clone())
    };
    diff_ids.iter().scan(String::new(), extend).collect()
}

impl Store {
    /// Adds an image, unless it is here. The store must be [shared](Self::share).
    pub(super) async fn add(
        &self,
        image: Incoming,
        name: Option<&Name>,
        staging: &Path,
        intake: &Intake,
    ) -> Result<Digest> {
        let Incoming { digest, config: bytes, source } = image;
        if !self.has(&digest) {
            let config: Config = config::parse(&bytes, "configuration")?;
            config.check()?;
            let layers = self.locate(&config, &intake.ids).await?;
            self.unpack(&config, &layers, Some(&*source), staging, intake).await?;
            self.add_record(&digest, &bytes, &layers, staging)?;
        }
        name.map(|name| self.set_name(name, &digest, &staging.join("name"))).transpose()?;
        Ok(digest)
    }

    /// An image's layers for these ids, which are unpacked first if need be. The store must be shared.
    pub(super) async fn unpacked(
        &self,
        digest: &Digest,
        config: &Config,
        intake: &Intake,
    ) -> Result<Unpacked> {
        let layers = self.locate(config, &intake.ids).await?;
        if layers.keys.iter().all(|key| self.folder(LAYERS).join(key).exists()) {
            return Ok(layers);
        }
        let (digest, intake) = (digest.clone(), intake.clone());
        self.with_staging(Some(digest.to_string()), |store, staging| async move {
            store
                .unpack(&store.config(&digest)?, &layers, None, &staging, &intake)
                .await
                .map(|()| layers)
        })
        .await
    }

    async fn locate(&self, config: &Config, ids: &IdMap) -> Result<Unpacked> {
        let is_overlay = self.has_overlays(ids).await?;
        let variant = key_of(&serde_json::json!([ids, is_overlay]).to_string());
        let mut chains = chains(config.diff_ids());
        if !is_overlay {
            chains.drain(..chains.len().saturating_sub(1));
        }
        let keys = chains.iter().map(|chain| format!("{chain}-{}", &variant[..16])).collect();
        Ok(Unpacked { keys, is_overlay })
    }

    /// Brings every blob and every unpacked layer of an image into the store, or none.
    async fn unpack(
        &self,
        config: &Config,
        layers: &Unpacked,
        source: Option<&dyn Source>,
        staging: &Path,
        intake: &Intake,
    ) -> Result<()> {
        let diff_ids = config.diff_ids();
        let fetch = |index: usize| async move {
            let stored = self.blob(&diff_ids[index]);
            match source {
                Some(source) if !stored.exists() => {
                    let staged = staging.join(format!("blob-{index}"));
                    source.fetch(index, &staged).await.map(|()| staged)
                }
                _ => {
                    source.inspect(|source| source.skip(index));
                    Ok(stored)
                }
            }
        };
        let (arrived, mut blobs) = mpsc::unbounded_channel();
        let fetch_all = async move {
            let mut fetches =
                futures_util::stream::iter(0..diff_ids.len()).map(fetch).buffered(PARALLEL_FETCHES);
            while let Some(blob) = fetches.next().await {
                let _ = arrived.send(blob?);
            }
            Result::<()>::Ok(())
        };
        let mut job = Job {
            store: self,
            staging,
            intake,
            room: Amount { bytes: intake.max_bytes, ..LIMIT },
            moves: Vec::new(),
        };
        let unpack_all = async {
            let is_stored = |key: &String| self.folder(LAYERS).join(key).exists();
            let is_whole = layers.keys.iter().all(is_stored)
                && diff_ids.iter().all(|it| self.blob(it).exists());
            let mut trees = Vec::new();
            for (index, diff_id) in diff_ids.iter().enumerate() {
                let Some(blob) = blobs.recv().await else { break };
                let key = &layers.keys[index.min(layers.keys.len() - 1)];
                // A new blob is checked by unpacking it, and is not needed if another pull has been quicker.
                let is_new = blob.starts_with(staging);
                if is_new && is_whole {
                    continue;
                }
                let layer = match is_whole || layers.is_overlay && is_stored(key) && !is_new {
                    true => self.folder(LAYERS).join(key),
                    false => job.unpack(&blob, diff_id, key, &trees).await?,
                };
                job.moves.extend(is_new.then(|| (blob, self.blob(diff_id))));
                trees.extend(layers.is_overlay.then(|| self.relative(&layer.join(TREE))));
            }
            Result::<()>::Ok(())
        };
        tokio::try_join!(fetch_all, unpack_all)?;
        job.publish().await
    }

    fn add_record(
        &self,
        digest: &Digest,
        config: &[u8],
        layers: &Unpacked,
        staging: &Path,
    ) -> Result<()> {
        let mut record = ImageRecord {
            version: VERSION,
            added_at: Timestamp::now(),
            size: 0,
            omits: Vec::new(),
            is_step: Config::is_of_step(config),
        };
        for key in &layers.keys {
            let LayerRecord { bytes, omits, .. } =
                LayerRecord::read(&self.folder(LAYERS).join(key));
            record.size += bytes;
            record.omits.extend(omits);
        }
        let staged = staging.join("record");
        make_folder(&staged)?;
        let written = state::replace_file(&staged.join(CONFIG), config, Durability::OldOrNew);
        written.context(|| format!("cannot write in {staged:?}"))?;
        write_json(&staged.join(RECORD), &record, Durability::Synced)?;
        move_in(&staged, &self.record_folder(digest))
    }
}

/// The layers of one image, as they are unpacked.
struct Job<'a> {
    store: &'a Store,
    staging: &'a Path,
    intake: &'a Intake,
    /// How much more they may expand to.
    room: Amount,
    /// What is ready, and its place in the store.
    moves: Vec<(PathBuf, PathBuf)>,
}

impl Job<'_> {
    /// Applies a blob over `lower`, in the staged layer `key`. Gives that layer's folder.
    async fn unpack(
        &mut self,
        blob: &Path,
        diff_id: &Digest,
        key: &str,
        lower: &[String],
    ) -> Result<PathBuf> {
        let Self { store, staging, intake, .. } = *self;
        let layer = staging.join(key);
        if !layer.exists() {
            make_folder(&layer)?;
            make_tree(&layer.join(TREE), &intake.ids)?;
            self.moves.push((layer.clone(), store.folder(LAYERS).join(key)));
        }
        let upper = store.relative(&layer.join(TREE));
        // Through an overlay, the layer's entries find the links and the folders of those below.
        let to = if lower.is_empty() {
            RootFs::Plain(upper)
        } else {
            let work = layer.with_extension("work");
            make_tree(&work, &intake.ids)?;
            RootFs::Overlay { lower: lower.into(), upper, work: store.relative(&work) }
        };
        let report = self.feed(blob, diff_id, to).await.map_err(|error| match error.code() {
            ErrorCode::TooLarge if error.message().contains("its limit") => {
                too_large(intake.max_bytes)
            }
            ErrorCode::InvalidRequest => damaged(format_args!("the layer {diff_id}: {error}")),
            ErrorCode::Unsupported => error.with_hint(
                "give this user more ids in /etc/subuid and /etc/subgid, or set ids = \"single\"",
            ),
            _ => error,
        })?;
        let mut record = LayerRecord::read(&layer);
        record.omits.extend(report.omitted);
        LayerRecord::write(&layer, record.bytes + report.amount.bytes, record.omits)?;
        Ok(layer)
    }

    /// Expands and hashes the blob on a thread, while the helper unpacks it.
    async fn feed(&mut self, blob: &Path, diff_id: &Digest, to: RootFs) -> Result<Report> {
        let (ours, theirs) = UnixStream::pair().context(|| "cannot make a socket")?;
        let (blob, room) = (blob.to_owned(), self.room);
        let expanded = blocking(move |unwanted| {
            Ok(expand(&blob, room.bytes, unwanted, |piece| send(&ours, piece)))
        });
        let stdin = Some(File::from(OwnedFd::from(theirs)));
        let unpacked = self.store.run(&self.intake.ids, Task::Unpack { to, limit: room }, stdin);
        let (report, length) = match tokio::join!(expanded, unpacked) {
            // The helper has stopped reading, and says why.
            (Ok(Err(error)), Err(cause)) if error.code() == ErrorCode::Io => return Err(cause),
            (expanded, unpacked) => match expanded?? {
                (found, length) if found == *diff_id => (unpacked?, length),
                (found, _) => {
                    return Err(damaged(format_args!(
                        "the layer {diff_id} has the digest {found}"
                    )));
                }
            },
        };
        self.room.bytes -= length.max(report.amount.bytes);
        self.room.entries -= report.amount.entries;
        Ok(report)
    }

    /// A layer that a loss of power had torn would be trusted ever after, so all reach the disk first.
    async fn publish(self) -> Result<()> {
        if self.moves.is_empty() {
            return Ok(());
        }
        let staging = self.staging.to_owned();
        blocking(move |unwanted| {
            Ok(state::sync_tree(&staging, unwanted).context(|| "cannot store the image")?)
        })
        .await?;
        self.moves.iter().try_for_each(|(from, to)| move_in(from, to))
    }
}

/// A plain write could raise `SIGPIPE` in a host that does not ignore it.
fn send(socket: &UnixStream, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let sent =
            rustix::io::retry_on_intr(|| rustix::net::send(socket, bytes, SendFlags::NOSIGNAL))?;
        bytes = &bytes[sent..];
    }
    Ok(())
}

/// Another pull may have brought the same thing meanwhile, which then stays.
fn move_in(from: &Path, to: &Path) -> Result<()> {
    let folder = to.with_file_name("");
    make_folder(&folder)?;
    match fs::rename(from, to) {
        Err(_) if to.exists() => Ok(()),
        moved => moved
            .and_then(|()| state::sync(&folder))
            .map_err(|error| Error::os("cannot store the image", error)),
    }
}
