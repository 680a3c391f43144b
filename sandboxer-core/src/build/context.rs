//! A build's context: its Dockerfile, and the sources that steps take from it.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use ignore::gitignore::Gitignore;
use sandboxer_guest::error::{Context as _, Fault, FaultKind};
use sandboxer_guest::layer::{Output, Selection, Source};
use sandboxer_guest::tree;

use super::dockerfile::MAX_BYTES;
use crate::image::{LIMIT, open_archive};
use crate::task::blocking;
use crate::workspace::ContextFilter;
use crate::{Error, ErrorCode, Result};

const DOCKERFILES: [&str; 3] = ["Dockerfile", "dockerfile", "Containerfile"];
const TAR_BLOCK: usize = 512;

#[derive(Clone)]
pub struct Context(Arc<Shared>);

struct Shared {
    root: OwnedFd,
    filter: Mutex<ContextFilter>,
}

/// What a step takes from its context.
#[derive(Clone, Debug)]
pub enum Wanted {
    Pattern(String),
    Text { name: String, text: String },
}

impl Wanted {
    /// The pattern that names this path and no other.
    pub fn literal(path: &str) -> String {
        path.chars()
            .flat_map(|c| "*?[\\".contains(c).then_some('\\').into_iter().chain([c]))
            .collect()
    }
}

/// What a step has been given.
#[derive(Default)]
pub struct Packed {
    /// Tars, in order, and for each whether it is an archive that was unpacked.
    pub tars: Vec<(PathBuf, bool)>,
    /// Of all that is in them, but times.
    pub digest: String,
    pub omitted: Vec<String>,
}

impl Context {
    /// Gives the context, and its Dockerfile's name and text. See [`ContextFilter`] for `includes`.
    pub fn open(
        folder: &Path,
        dockerfile: Option<&Path>,
        inline: Option<String>,
        includes: Option<Gitignore>,
    ) -> Result<(Self, PathBuf, String)> {
        let root = open_root(folder)?;
        let first_of = |paths: &[&Path]| -> Result<_> {
            let mut texts = paths.iter().map(|path| {
                Ok(read_text(&root, folder, path)?.map(|text| (path.to_path_buf(), text)))
            });
            texts.find_map(Result::transpose).transpose()
        };
        let usual = DOCKERFILES.map(Path::new);
        let found: Option<(PathBuf, String)> = match inline {
            Some(text) => Some(("dockerfile_inline".into(), text)),
            None => first_of(dockerfile.as_ref().map_or(&usual[..], std::slice::from_ref))?,
        };
        let Some((path, text)) = found else {
            let message = format!(
                "there is no Dockerfile at {:?}",
                folder.join(dockerfile.unwrap_or(usual[0]))
            );
            return Err(Error::new(ErrorCode::FileNotFound, message));
        };
        let mut own = path.as_os_str().to_owned();
        own.push(".dockerignore");
        let (_, ignored) = first_of(&[own.as_ref(), ".dockerignore".as_ref()])?.unwrap_or_default();
        Ok((Self::of(folder, &ignored, includes)?, folder.join(path), text))
    }

    /// The files of a folder, but for those that `dockerignore` lists.
    pub fn of(folder: &Path, dockerignore: &str, includes: Option<Gitignore>) -> Result<Self> {
        let filter = ContextFilter::new(folder, dockerignore, includes).map_err(|error| {
            Error::new(ErrorCode::BuildFailed, format!(".dockerignore: {error}"))
        })?;
        Ok(Self(Arc::new(Shared { root: open_root(folder)?, filter: filter.into() })))
    }

    /// The credentials that were left out so far.
    pub fn withheld(&self) -> Vec<String> {
        let filter = self.0.filter.lock().unwrap_or_else(PoisonError::into_inner);
        filter.withheld.iter().map(|path| path.to_string_lossy().into()).collect()
    }

    /// Reads the sources. With a `stem`, they are also written as tars, whose paths start so.
    pub async fn pack(
        &self,
        wanted: &[Wanted],
        unpacks: bool,
        stem: Option<PathBuf>,
    ) -> Result<Packed> {
        let (Self(shared), wanted) = (self.clone(), wanted.to_vec());
        blocking(move |unwanted| {
            let mut filter = shared.filter.lock().unwrap_or_else(PoisonError::into_inner);
            let root = shared.root.try_clone().context(|| "cannot read the context")?;
            let selection = Selection::new(vec![root], Some(&mut *filter));
            let summary = Summary { hasher: blake3::Hasher::new(), unwanted };
            let packed = Packer { selection, summary, stem, packed: Packed::default() }
                .pack(&wanted, unpacks);
            packed.map_err(|fault| match fault.kind {
                FaultKind::NotFound => explain_missing(fault, &filter),
                _ => fault.into(),
            })
        })
        .await
    }
}

fn open_root(folder: &Path) -> Result<OwnedFd> {
    let action = || format!("cannot read the context {folder:?}");
    Ok(tree::open_folder(rustix::fs::CWD, folder.canonicalize().context(action)?)
        .context(action)?)
}

fn explain_missing(fault: Fault, filter: &ContextFilter) -> Error {
    let is_named = |path: &&PathBuf| fault.message.contains(&*path.to_string_lossy());
    let hint = match filter.withheld.iter().find(is_named) {
        Some(path) => {
            format!("{path:?} is a credential; `workspace.include` or `with_secrets` copies it")
        }
        None => "a path starts at the context, and .dockerignore may leave it out".into(),
    };
    Error::from(fault).with_hint(hint)
}

/// A relative path cannot lead out of the context, or its text could show in an error.
fn read_text(root: &OwnedFd, folder: &Path, path: &Path) -> Result<Option<String>> {
    let action = || format!("cannot read {:?}", folder.join(path));
    let file = if path.is_absolute() || path.starts_with("..") {
        match tree::open_regular(&folder.join(path)) {
            Err(fault) if fault.kind == FaultKind::NotFound => None,
            opened => Some(opened?.0),
        }
    } else {
        let mut selection = Selection::new(vec![root.try_clone().context(action)?], None);
        match selection.find(&path.to_string_lossy()).as_deref() {
            Ok([source]) => selection.file(source)?,
            Err(fault) if fault.kind != FaultKind::NotFound => return Err(fault.clone().into()),
            _ => None,
        }
    };
    let Some(file) = file else { return Ok(None) };
    let mut bytes = Vec::new();
    file.take(MAX_BYTES + 1).read_to_end(&mut bytes).context(action)?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(Error::new(
            ErrorCode::TooLarge,
            format!("{}: it is larger than 1MiB", action()),
        ));
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(Some(text.into())),
        _ => Err(Error::new(ErrorCode::BuildFailed, format!("{}: it is not UTF-8", action()))),
    }
}

struct Summary<'a> {
    hasher: blake3::Hasher,
    unwanted: &'a AtomicBool,
}

impl Write for Summary<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.unwanted.load(Ordering::Relaxed) {
            return Err(io::Error::other("the build was cancelled"));
        }
        self.hasher.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Packer<'a> {
    selection: Selection<'a>,
    summary: Summary<'a>,
    stem: Option<PathBuf>,
    packed: Packed,
}

enum Item<'a> {
    Source(Source),
    Text(&'a str, &'a str),
}

impl Packer<'_> {
    fn pack(mut self, wanted: &[Wanted], unpacks: bool) -> Result<Packed, Fault> {
        let mut items = Vec::new();
        for wanted in wanted {
            match wanted {
                Wanted::Text { name, text } => items.push(Item::Text(name, text)),
                Wanted::Pattern(pattern) => {
                    for source in self.selection.find(pattern)? {
                        let file = if unpacks { self.selection.file(&source)? } else { None };
                        match file.filter(is_archive) {
                            Some(archive) => {
                                self.write_items(&std::mem::take(&mut items))?;
                                self.write_archive(archive)
                                    .context(|| format!("cannot unpack {pattern:?}"))?;
                            }
                            None => items.push(Item::Source(source)),
                        }
                    }
                }
            }
        }
        self.write_items(&items)?;
        Ok(Packed { digest: self.summary.hasher.finalize().to_string(), ..self.packed })
    }

    fn next_tar(&mut self, is_archive: bool) -> io::Result<Box<dyn Write>> {
        let Some(stem) = &self.stem else { return Ok(Box::new(io::sink())) };
        let path = stem.with_extension(self.packed.tars.len().to_string());
        let file = File::create_new(&path)?;
        self.packed.tars.push((path, is_archive));
        Ok(Box::new(BufWriter::with_capacity(256 << 10, file)))
    }

    fn write_items(&mut self, items: &[Item]) -> Result<(), Fault> {
        if items.is_empty() {
            return Ok(());
        }
        let mut tar = self.next_tar(false).context(|| "cannot write the sources")?;
        let mut output = Output::new(&mut tar, &mut self.summary, LIMIT);
        for item in items {
            match item {
                Item::Source(source) => self.selection.write(source, &mut output)?,
                Item::Text(name, text) => output.add_text(name, text)?,
            }
        }
        self.packed.omitted.extend(output.finish()?.omitted);
        Ok(())
    }

    fn write_archive(&mut self, mut file: File) -> io::Result<()> {
        file.rewind()?;
        writeln!(self.summary, "an archive of {}", file.metadata()?.len())?;
        io::copy(&mut file, &mut self.summary)?;
        if self.stem.is_none() {
            return Ok(());
        }
        file.rewind()?;
        let mut tar = self.next_tar(true)?;
        if io::copy(&mut open_archive(file)?.take(LIMIT.bytes + 1), &mut tar)? > LIMIT.bytes {
            return Err(io::Error::other("it expands to more than 64GiB"));
        }
        tar.flush()
    }
}

/// As in Docker, the contents decide and the name does not.
fn is_archive(file: &File) -> bool {
    let mut block = [0; TAR_BLOCK];
    let read = file.try_clone().and_then(open_archive).and_then(|mut it| it.read_exact(&mut block));
    let mut header = tar::Header::from_byte_slice(&block).clone();
    let stated = header.cksum().ok();
    header.set_cksum();
    read.is_ok() && stated.is_some() && stated == header.cksum().ok()
}
