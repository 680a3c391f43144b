//! Images in files: an OCI layout or its tar, what `docker save` writes, or a plain root filesystem.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use async_trait::async_trait;
use sandboxer_guest::error::{Context, Fault};
use sandboxer_guest::layer::Entry;
use sandboxer_guest::tree::open_regular;

use super::compression::{expand, too_large};
use super::config::{self, Config, Descriptor, MAX_DOCUMENT, Manifest};
use super::ingest::{Incoming, Source};
use super::saved::archive::{self, Members, is_compressed};
use super::{Digest, Name, damaged};
use crate::task::blocking;
use crate::{Error, ErrorCode, Result};

/// Where containerd and Docker put an image's whole name, and where the specification puts a name or a tag.
const NAME_KEYS: [&str; 2] = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];
/// How deep indexes may nest.
pub const MAX_INDEXES: usize = 4;
const PIECE: u64 = 64 << 20;

/// The image in a file, and the name that it has there.
pub struct Found {
    pub image: Incoming,
    pub name: Option<Name>,
}

/// The files that an image is made of.
enum Files {
    Folder(PathBuf),
    /// Its members share one position.
    Archive(Mutex<Members>),
}

struct Layers {
    files: Arc<Files>,
    paths: Vec<PathBuf>,
    /// The bytes of all of them so far. A manifest can name one file many times.
    copied: Arc<AtomicU64>,
    max_bytes: u64,
}

/// Reads what a file says of its image, which blocks. `wanted` chooses among several.
pub fn open(
    path: &Path,
    wanted: Option<&str>,
    staging: &Path,
    max_bytes: u64,
    unwanted: &AtomicBool,
) -> Result<Found> {
    if path.is_dir() {
        return Files::Folder(path.into()).image(wanted, max_bytes);
    }
    let action = || format!("cannot read {path:?}");
    let mut start = Vec::new();
    open_regular(path)?.0.take(8).read_to_end(&mut start).context(action)?;
    let mut tar = path.to_owned();
    if is_compressed(&start) {
        tar = staging.join("expanded");
        let mut file = File::create(&tar).context(|| format!("cannot write {tar:?}"))?;
        expand(path, max_bytes, unwanted, |piece| file.write_all(piece))?;
    }
    if Entry::read(&mut File::open(&tar).context(action)?).is_err() {
        let error = Error::new(ErrorCode::InvalidRequest, "it is no tar archive");
        return Err(error.with_hint(
            "give an OCI layout, what `docker save` writes, or the tar of a root filesystem",
        ));
    }
    // A root filesystem may have members that are of no use here.
    if let Ok(members) = Members::new(File::open(&tar).context(action)?) {
        if members.has("oci-layout") || members.has("manifest.json") && !members.has("etc") {
            return Files::Archive(members.into()).image(wanted, max_bytes);
        }
        if members.has("repositories") || members.has("blobs") {
            return Err(damaged(format_args!(
                "{path:?} is an archive of images that lacks its manifest"
            )));
        }
    }
    let (diff_id, length) = expand(&tar, max_bytes, unwanted, |_| Ok(()))?;
    if length == 0 {
        return Err(damaged(format_args!("{path:?} is empty")));
    }
    let config = Config::of_one_layer(&diff_id);
    let source = Box::new(OneFile(tar));
    Ok(Found { image: Incoming { digest: Digest::of(&config), config, source }, name: None })
}

impl Files {
    fn image(self, wanted: Option<&str>, max_bytes: u64) -> Result<Found> {
        // Since its release 25, Docker saves both. Only its own manifest leaves out what was not saved.
        let (digest, config, paths, name) = match self.read("manifest.json".as_ref()) {
            Ok(listed) => self.saved_by_docker(&listed, wanted)?,
            Err(_) => self.in_layout(wanted)?,
        };
        if config::parse::<Config>(&config, "configuration")?.diff_ids().len() != paths.len() {
            return Err(damaged(
                "its manifest and its configuration differ in the number of layers",
            ));
        }
        let source =
            Box::new(Layers { files: Arc::new(self), paths, copied: Arc::default(), max_bytes });
        Ok(Found { image: Incoming { digest, config, source }, name })
    }

    fn saved_by_docker(&self, listed: &[u8], wanted: Option<&str>) -> Result<Parts> {
        let images: Vec<archive::Manifest> = config::parse(listed, "manifest")?;
        let (image, name) =
            choose(&images, wanted, |image| image.repo_tags.clone().unwrap_or_default())?;
        let config = self.read(&image.config)?;
        Ok((Digest::of(&config), config, image.layers.clone(), name))
    }

    fn in_layout(&self, wanted: Option<&str>) -> Result<Parts> {
        let index: Manifest = config::parse(&self.read("index.json".as_ref())?, "index")?;
        let names = |it: &Descriptor| {
            NAME_KEYS.iter().filter_map(|key| it.annotations.get(*key).cloned()).collect::<Vec<_>>()
        };
        // Entries that differ only in their platform are one image.
        let is_one = index
            .manifests
            .iter()
            .all(|it| it.platform.is_some() && names(it) == names(&index.manifests[0]));
        let entries =
            if is_one { std::slice::from_ref(index.for_this_machine()?) } else { &index.manifests };
        let (top, name) = choose(entries, wanted, names)?;
        let mut next = top.clone();
        for _ in 0..MAX_INDEXES {
            let manifest: Manifest = config::parse(&self.read_blob(&next)?, "manifest")?;
            if let Some(config) = &manifest.config {
                let layers = manifest.layers.iter().map(blob_path).collect();
                return Ok((top.digest.clone(), self.read_blob(config)?, layers, name));
            }
            next = manifest.for_this_machine()?.clone();
        }
        Err(damaged("its indexes nest too deep"))
    }

    fn read_blob(&self, blob: &Descriptor) -> Result<Vec<u8>> {
        let bytes = self.read(&blob_path(blob))?;
        blob.check(&bytes).map(|()| bytes)
    }

    fn read(&self, path: &Path) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.with(path, |file| Ok(file.take(MAX_DOCUMENT).read_to_end(&mut bytes)?))?;
        Ok(bytes)
    }

    fn with<T>(
        &self,
        path: &Path,
        read: impl FnOnce(&mut io::Take<&File>) -> Result<T>,
    ) -> Result<T> {
        match self {
            Self::Archive(members) => {
                let members = members.lock().unwrap_or_else(PoisonError::into_inner);
                read(&mut members.open(path).map_err(damaged)?)
            }
            Self::Folder(folder) => {
                // Its own links and names must not choose among the host's other files.
                let real =
                    |path: &Path| path.canonicalize().context(|| format!("cannot read {path:?}"));
                let file = real(&folder.join(path))?;
                if !file.starts_with(real(folder)?) {
                    return Err(damaged(format_args!("{path:?} leads out of {folder:?}")));
                }
                read(&mut (&open_regular(&file)?.0).take(u64::MAX))
            }
        }
    }
}

/// An image's digest, its configuration, the files of its layers, and its name.
type Parts = (Digest, Vec<u8>, Vec<PathBuf>, Option<Name>);

fn blob_path(blob: &Descriptor) -> PathBuf {
    Path::new("blobs/sha256").join(blob.digest.hex())
}

/// The image that has the name or the tag `wanted`, or else the only one. Also gives its own name.
fn choose<'a, T>(
    images: &'a [T],
    wanted: Option<&str>,
    names_of: impl Fn(&T) -> Vec<String>,
) -> Result<(&'a T, Option<Name>)> {
    let is_wanted = |name: &String| {
        let as_name = wanted.and_then(|wanted| Name::parse(wanted).ok());
        Some(&**name) == wanted || as_name.is_some() && as_name == Name::parse(name).ok()
    };
    let named = images.iter().find(|image| names_of(image).iter().any(is_wanted));
    let image = match (named, images, wanted) {
        (Some(image), ..) | (None, [image], None) => image,
        _ => {
            let names: Vec<_> = images.iter().flat_map(&names_of).take(20).collect();
            return Err(match wanted {
                Some(wanted) => Error::new(
                    ErrorCode::ImageNotFound,
                    format!("the file has no {wanted:?}, but {names:?}"),
                ),
                None => Error::invalid(format!("the file has {} images: {names:?}", images.len())),
            }
            .with_hint("choose one, as in oci:DIR:TAG or docker-archive:FILE:NAME"));
        }
    };
    // A bare word is only a tag.
    let name = names_of(image)
        .iter()
        .filter(|name| name.contains([':', '/']))
        .find_map(|name| Name::parse_tag(name).ok());
    Ok((image, name))
}

#[async_trait]
impl Source for Layers {
    async fn fetch(&self, index: usize, to: &Path) -> Result<()> {
        let (files, path, to) = (Arc::clone(&self.files), self.paths[index].clone(), to.to_owned());
        let copied = Arc::clone(&self.copied);
        let max_bytes = self.max_bytes;
        blocking(move |unwanted| {
            files.with(&path, |file| copy(file, &to, &copied, max_bytes, unwanted))
        })
        .await
    }
}

/// The source of an image whose only new layer is in this file.
pub struct OneFile(pub PathBuf);

#[async_trait]
impl Source for OneFile {
    async fn fetch(&self, _index: usize, to: &Path) -> Result<()> {
        let (from, to) = (self.0.clone(), to.to_owned());
        blocking(move |unwanted| {
            // A file in the staging folder is ours to take.
            if from.parent() == to.parent() {
                return Ok(fs::rename(&from, &to).context(|| format!("cannot write {to:?}"))?);
            }
            let (file, _) = open_regular(&from)?;
            copy(&mut (&file).take(u64::MAX), &to, &AtomicU64::new(0), u64::MAX, unwanted)
        })
        .await
    }
}

fn copy(
    from: &mut io::Take<&File>,
    to: &Path,
    copied: &AtomicU64,
    max_bytes: u64,
    unwanted: &AtomicBool,
) -> Result<()> {
    let action = || "cannot store a layer";
    let mut file = File::create_new(to).context(action)?;
    while !unwanted.load(Ordering::Relaxed) {
        let length = io::copy(&mut from.take(PIECE), &mut file).context(action)?;
        if length == 0 {
            return Ok(());
        }
        if copied.fetch_add(length, Ordering::Relaxed) + length > max_bytes {
            return Err(too_large(max_bytes));
        }
    }
    Err(Fault::cancelled().into())
}
