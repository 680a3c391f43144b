//! The images of a state directory, and their names.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use sandboxer_guest::error::Context;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::config::{self, Config};
use super::name::{Version, is_hex};
use super::{Digest, Image, Name, VERSION};
use crate::state::{self, Durability, IMAGES, Lock, StateDir, parse_versioned};
use crate::{Error, ErrorCode, Result};

pub const NAMES: &str = "names";
pub const RECORDS: &str = "records";
pub const BLOBS: &str = "blobs";
pub const LAYERS: &str = "layers";
pub const SAVED: &str = "saved";
pub const STEPS: &str = "steps";
pub const STAGING: &str = "staging";
/// In an image's record.
pub const RECORD: &str = "image.json";
pub const CONFIG: &str = "config.json";
/// In a layer's folder.
pub const TREE: &str = "tree";
pub const LAYER_RECORD: &str = "layer.json";
/// The fewest digits of a digest that stand for it.
const MIN_PREFIX: usize = 12;

#[derive(Clone)]
pub(crate) struct Store(pub StateDir);

#[derive(Serialize, Deserialize)]
pub struct ImageRecord {
    pub version: u32,
    pub added_at: Timestamp,
    pub size: u64,
    pub omits: Vec<String>,
    /// Whether it only holds the files after a step of a build.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_step: bool,
}

#[derive(Serialize, Deserialize)]
struct NameRecord {
    version: u32,
    name: String,
    digest: Digest,
}

/// What a layer holds.
#[derive(Default, Serialize, Deserialize)]
pub struct LayerRecord {
    version: u32,
    pub bytes: u64,
    pub omits: Vec<String>,
}

impl LayerRecord {
    pub fn write(layer: &Path, bytes: u64, omits: Vec<String>) -> Result<()> {
        write_json(
            &layer.join(LAYER_RECORD),
            &Self { version: VERSION, bytes, omits },
            Durability::Unsynced,
        )
    }

    /// It only informs, so a layer is of use without one.
    pub fn read(layer: &Path) -> Self {
        read_json(&layer.join(LAYER_RECORD)).ok().flatten().unwrap_or_default()
    }
}

/// `None` if there is no such file.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        bytes => {
            let bytes = bytes.context(|| format!("cannot read {path:?}"))?;
            parse_versioned(&bytes, VERSION, format_args!("{path:?}")).map(Some)
        }
    }
}

pub fn write_json(path: &Path, value: &impl Serialize, durability: Durability) -> Result<()> {
    let json = serde_json::json!(value).to_string();
    Ok(state::replace_file(path, json.as_bytes(), durability)
        .context(|| format!("cannot write {path:?}"))?)
}

pub fn make_folder(path: &Path) -> Result<()> {
    Ok(fs::create_dir_all(path).context(|| format!("cannot make {path:?}"))?)
}

/// A name for a file, from any text.
pub fn key_of(text: &str) -> String {
    blake3::hash(text.as_bytes()).to_hex()[..32].into()
}

impl Store {
    pub(super) fn folder(&self, name: &str) -> PathBuf {
        self.0.path().join(IMAGES).join(name)
    }

    /// The names in one of its folders.
    pub(super) fn keys(&self, folder: &str) -> Result<Vec<String>> {
        let path = self.folder(folder);
        let entries = match fs::read_dir(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.and_then(Iterator::collect::<io::Result<Vec<_>>>),
        };
        let entries = entries.context(|| format!("cannot read {path:?}"))?;
        Ok(entries.iter().filter_map(|entry| entry.file_name().into_string().ok()).collect())
    }

    pub(super) fn record_folder(&self, digest: &Digest) -> PathBuf {
        self.folder(RECORDS).join(digest.hex())
    }

    pub(super) fn blob(&self, diff_id: &Digest) -> PathBuf {
        self.folder(BLOBS).join(diff_id.hex())
    }

    /// A path in the state directory, as the guest's helpers take it.
    pub(super) fn relative(&self, path: &Path) -> String {
        path.strip_prefix(self.0.path()).unwrap_or(path).to_string_lossy().into()
    }

    /// Keeps all that is in the store from being pruned.
    pub async fn share(&self) -> Result<Lock> {
        let path = self.0.make(IMAGES)?;
        let attempt = || {
            File::open(&path).and_then(Lock::try_shared).context(|| format!("cannot lock {path:?}"))
        };
        Lock::wait_for(|| Ok(attempt()?)).await
    }

    pub fn has(&self, digest: &Digest) -> bool {
        self.record_folder(digest).exists()
    }

    pub(super) fn named(&self, name: &Name) -> Result<Option<Digest>> {
        let digest = match &name.version {
            Version::Digest(digest) => Some(digest.clone()),
            Version::Tag(_) => {
                read_json(&self.name_file(&name.to_string()))?.map(|it: NameRecord| it.digest)
            }
        };
        Ok(digest.filter(|digest| self.has(digest)))
    }

    /// The image with this name, this digest, or a digest that starts so. Also gives the name, if it is one.
    pub fn find(&self, typed: &str) -> Result<(Digest, Option<Name>)> {
        let digits = typed.strip_prefix("sha256:").unwrap_or(typed);
        if digits.len() >= MIN_PREFIX && is_hex(digits) {
            let found = self.digests()?.into_iter().find(|it| it.hex().starts_with(digits));
            if let Some(digest) = found {
                return Ok((digest, None));
            }
        }
        let name = Name::parse(typed)?;
        let digest = self.named(&name)?.ok_or_else(|| self.not_found(typed))?;
        Ok((digest, Some(name)))
    }

    pub(super) fn not_found(&self, name: impl std::fmt::Display) -> Error {
        let message = format!("there is no image \"{name}\" in {:?}", self.0.path());
        Error::new(ErrorCode::ImageNotFound, message)
            .with_hint("`sandboxer images list` shows those that exist")
    }

    fn name_file(&self, name: &str) -> PathBuf {
        self.folder(NAMES).join(key_of(name))
    }

    /// Makes or moves a name. `scratch` is a path that no one else writes.
    pub(super) fn set_name(&self, name: &Name, digest: &Digest, scratch: &Path) -> Result<()> {
        let record =
            NameRecord { version: VERSION, name: name.to_string(), digest: digest.clone() };
        write_json(scratch, &record, Durability::OldOrNew)?;
        make_folder(&self.folder(NAMES))?;
        let moved = fs::rename(scratch, self.name_file(&record.name));
        Ok(moved
            .and_then(|()| state::sync(&self.folder(NAMES)))
            .context(|| format!("cannot name \"{name}\""))?)
    }

    pub(super) fn remove_name(&self, name: &str) -> Result<()> {
        state::remove_tree(&self.name_file(name))
    }

    /// The names of each image that has any, sorted.
    pub(super) fn names(&self) -> Result<HashMap<Digest, Vec<String>>> {
        let mut names = HashMap::<_, Vec<_>>::new();
        for key in self.keys(NAMES)? {
            if let Some(NameRecord { name, digest, .. }) = read_json(&self.folder(NAMES).join(key))?
            {
                names.entry(digest).or_default().push(name);
            }
        }
        names.values_mut().for_each(|names| names.sort());
        Ok(names)
    }

    pub(super) fn digests(&self) -> Result<Vec<Digest>> {
        Ok(self.keys(RECORDS)?.iter().filter_map(|hex| Digest::from_hex(hex)).collect())
    }

    pub(super) fn config_bytes(&self, digest: &Digest) -> Result<Vec<u8>> {
        match fs::read(self.record_folder(digest).join(CONFIG)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(self.not_found(digest)),
            bytes => Ok(bytes.context(|| format!("cannot read the image {digest}"))?),
        }
    }

    pub fn config(&self, digest: &Digest) -> Result<Config> {
        config::parse(&self.config_bytes(digest)?, "configuration")
    }

    /// Every image, oldest first.
    pub fn list(&self) -> Result<Vec<Image>> {
        let mut names = self.names()?;
        let mut images = Vec::new();
        for digest in self.digests()?.into_iter().filter(|digest| !self.is_step(digest)) {
            match self.unnamed(&digest) {
                Err(error) if error.code() == ErrorCode::ImageNotFound => {}
                image => images
                    .push(Image { names: names.remove(&digest).unwrap_or_default(), ..image? }),
            }
        }
        images.sort_by_key(|image| image.added_at);
        Ok(images)
    }

    pub(super) fn is_step(&self, digest: &Digest) -> bool {
        let record = read_json::<ImageRecord>(&self.record_folder(digest).join(RECORD));
        record.is_ok_and(|record| record.is_some_and(|record| record.is_step))
    }

    pub fn describe(&self, digest: &Digest) -> Result<Image> {
        Ok(Image {
            names: self.names()?.remove(digest).unwrap_or_default(),
            ..self.unnamed(digest)?
        })
    }

    /// An image, without the time that it takes to find its names.
    pub fn unnamed(&self, digest: &Digest) -> Result<Image> {
        let record = read_json(&self.record_folder(digest).join(RECORD))?;
        let ImageRecord { added_at, size, omits, .. } =
            record.ok_or_else(|| self.not_found(digest))?;
        Ok(Image {
            digest: digest.to_string(),
            names: Vec::new(),
            size,
            added_at,
            omits,
            withheld: Vec::new(),
        })
    }
}
