//! The sources of a `COPY`: finding them in a build's context or in an image's layers, and writing them as a tar.
//!
//! In that tar, a source that is no folder lies in [`FILES`], and the contents of each folder in [`TREES`]. A link
//! leads nowhere but within the root, and each step is taken by descriptor.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Stat};
use tar::{EntryType, Header};

use super::attributes::{self, PAX_PREFIX};
use super::merge::{Found, look_up, read_link};
use super::{Amount, Owners, Report, unpack};
use crate::error::{Context, Fault, FaultKind};
use crate::owner::Owner;
use crate::sys;
use crate::tree::{self, MAX_DEPTH};

const MAX_MATCHES: usize = 100_000;
pub(super) const FILES: &str = "files";
/// Where that tar has the contents of the sources that are folders.
pub const TREES: &str = "trees";

/// What a context makes of one of its paths.
#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    /// It is there.
    Keep,
    /// It is not, and nor is anything in it.
    Skip,
    /// It is a folder that is only there for what is kept within it.
    LookInside,
}

/// Decides which files a root has. Paths are relative to that.
pub trait Filter {
    /// Whether a path is there.
    fn judge(&mut self, path: &Path, is_folder: bool) -> Verdict;

    /// What to copy in place of a file's contents, if anything.
    fn replacement(&mut self, _path: &Path, _file: &File) -> Result<Option<Vec<u8>>, Fault> {
        Ok(None)
    }
}

/// Layers to select from.
pub struct Selection<'a> {
    /// Top first.
    layers: Vec<OwnedFd>,
    /// Without one, all is there, with its owners and its attributes.
    filter: Option<&'a mut dyn Filter>,
    owners: Owners,
}

/// A path that a pattern has named.
pub struct Source {
    /// The last name of the path as it was named, which may be a link's.
    name: OsString,
    /// With no link in it.
    path: PathBuf,
}

/// Where sources are written.
pub struct Output<'a> {
    tar: tar::Builder<&'a mut dyn Write>,
    /// Gets all that matters of each entry, which its time does not.
    summary: &'a mut dyn Write,
    limit: Amount,
    report: Report,
}

impl<'a> Selection<'a> {
    /// `layers` are bottom first.
    pub fn new(mut layers: Vec<OwnedFd>, filter: Option<&'a mut dyn Filter>) -> Self {
        layers.reverse();
        Self { layers, filter, owners: Owners::Real }
    }

    /// Says how the layers hold their owners.
    pub fn with_owners(self, owners: Owners) -> Self {
        Self { owners, ..self }
    }

    /// What `pattern` names. It is an error if one with no wildcard names nothing.
    pub fn find(&mut self, pattern: &str) -> Result<Vec<Source>, Fault> {
        let action = || format!("cannot read {pattern:?}");
        let has_wildcard =
            |name: &OsStr| name.as_bytes().iter().any(|byte| b"*?[\\".contains(byte));
        let mut named = vec![PathBuf::new()];
        for step in &unpack::clean(pattern.as_bytes()) {
            if !has_wildcard(step) {
                named.iter_mut().for_each(|path| path.push(step));
                continue;
            }
            let mut matched = Vec::new();
            for folder in named {
                let found = self.resolve(&folder).and_then(|path| self.open(&path));
                if let Some((_, Found::Folder { parts, .. })) = found.context(action)? {
                    let names = names_in(&parts).context(action)?.into_iter();
                    let names = names.filter(|name| sys::matches_pattern(step, name));
                    matched.extend(names.map(|name| folder.join(name)));
                }
                // With links to `.`, each step of a pattern multiplies the matches.
                if matched.len() > MAX_MATCHES {
                    let message = format!("{pattern:?} matches more than {MAX_MATCHES} paths");
                    return Err(Fault::new(FaultKind::TooLarge, message));
                }
            }
            named = matched;
        }
        let mut sources = Vec::new();
        for as_named in named {
            let path = self.resolve(&as_named).context(action)?;
            if self.open(&path).context(action)?.is_some() {
                sources
                    .push(Source { name: as_named.file_name().unwrap_or_default().into(), path });
            }
        }
        if sources.is_empty() && !has_wildcard(pattern.as_ref()) {
            return Err(Fault::new(FaultKind::NotFound, format!("there is no {pattern:?}")));
        }
        Ok(sources)
    }

    /// The source's contents, if it is a regular file.
    pub fn file(&mut self, source: &Source) -> Result<Option<File>, Fault> {
        match self.open(&source.path).context(|| format!("cannot read {:?}", source.path))? {
            Some((_, Found::File(file))) => Ok(Some(file)),
            _ => Ok(None),
        }
    }

    /// Adds a source, with all that is in it.
    pub fn write(&mut self, source: &Source, output: &mut Output) -> Result<(), Fault> {
        let Source { name, path } = source;
        let found = self.open(path).context(|| format!("cannot read {path:?}"))?;
        let Some((stat, found)) = found else { return Ok(()) };
        let to = match found {
            Found::Folder { .. } => PathBuf::from(TREES),
            _ => Path::new(FILES).join(name),
        };
        self.add(path, &to, &stat, &found, Verdict::Keep, output)
    }

    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        unpack::resolve(path, |path| match read_link(&self.layers, path) {
            // What may not be read is no link, and may be left out.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(None),
            target => target,
        })
    }

    fn open(&mut self, path: &Path) -> io::Result<Option<(Stat, Found)>> {
        let parts: Vec<_> = self.layers.iter().map(OwnedFd::try_clone).collect::<Result<_, _>>()?;
        let Some(top) = parts.first() else { return Ok(None) };
        let mut at = (rustix::fs::fstat(top)?, Found::Folder { parts, is_opaque: false });
        let mut walked = PathBuf::new();
        for name in path {
            walked.push(name);
            let Found::Folder { parts, .. } = &at.1 else { return Ok(None) };
            let Some((_, stat, found)) = self.enter(parts, &walked, name)? else { return Ok(None) };
            at = (stat, found);
        }
        Ok(Some(at))
    }

    /// The filter comes first, since what it leaves out may not be readable.
    fn enter(
        &mut self,
        parts: &[OwnedFd],
        path: &Path,
        name: &OsStr,
    ) -> io::Result<Option<(Verdict, Stat, Found)>> {
        let verdict = self.filter.as_mut().map_or(Verdict::Keep, |filter| {
            let stat = rustix::fs::statat(&parts[0], name, AtFlags::SYMLINK_NOFOLLOW);
            filter.judge(path, stat.is_ok_and(|it| FileType::from_raw_mode(it.st_mode).is_dir()))
        });
        let found = if verdict == Verdict::Skip { None } else { look_up(parts, name)? };
        let found = found.filter(|(_, found)| !matches!(found, Found::Whiteout));
        Ok(found.map(|(stat, found)| (verdict, stat, found)))
    }

    fn add(
        &mut self,
        path: &Path,
        to: &Path,
        stat: &Stat,
        found: &Found,
        verdict: Verdict,
        output: &mut Output,
    ) -> Result<(), Fault> {
        let action = || format!("cannot copy {path:?}");
        let mut header = Header::new_gnu();
        header.set_mode(stat.st_mode & 0o7777);
        let owner =
            if self.filter.is_none() { found.owner(stat, self.owners) } else { Owner::ROOT };
        header.set_uid(owner.uid.into());
        header.set_gid(owner.gid.into());
        header.set_size(0);
        header.set_entry_type(EntryType::Directory);
        let size = if let Found::File(_) = found { stat.st_size as u64 } else { 0 };
        output.report.count(size, output.limit)?;
        match found {
            Found::Folder { .. } if verdict == Verdict::LookInside => {}
            Found::Folder { .. } => output.append(header, stat, to, io::empty()).context(action)?,
            Found::File(file) => {
                header.set_entry_type(EntryType::Regular);
                let replacement = match &mut self.filter {
                    Some(filter) => filter.replacement(path, file)?,
                    None => output.append_attributes(file).map(|()| None).context(action)?,
                };
                header.set_size(replacement.as_ref().map_or(size, |text| text.len() as u64));
                match replacement {
                    Some(text) => output.append(header, stat, to, &text[..]),
                    None => output.append(header, stat, to, file),
                }
                .context(action)?;
            }
            Found::Link(target) => output.append_link(header, to, target).context(action)?,
            Found::Special if FileType::from_raw_mode(stat.st_mode) == FileType::Fifo => {
                header.set_entry_type(EntryType::Fifo);
                output.append(header, stat, to, io::empty()).context(action)?;
            }
            Found::Special | Found::Whiteout => output.report.omit(path),
        }

        let Found::Folder { parts, .. } = found else { return Ok(()) };
        if path.iter().count() > MAX_DEPTH {
            let message = format!("folders nest more than {MAX_DEPTH} deep");
            return Err(Fault::new(FaultKind::TooLarge, message));
        }
        for name in names_in(parts).context(action)? {
            let path = path.join(&name);
            let entered = self.enter(parts, &path, &name);
            if let Some((verdict, stat, found)) =
                entered.context(|| format!("cannot copy {path:?}"))?
            {
                self.add(&path, &to.join(name), &stat, &found, verdict, output)?;
            }
        }
        Ok(())
    }
}

fn names_in(parts: &[OwnedFd]) -> io::Result<BTreeSet<OsString>> {
    let mut names = BTreeSet::new();
    for part in parts {
        names.extend(tree::names(part)?);
    }
    Ok(names)
}

impl<'a> Output<'a> {
    /// Writes a tar to `tar`, and to `summary` what a cache can be keyed on.
    pub fn new(tar: &'a mut dyn Write, summary: &'a mut dyn Write, limit: Amount) -> Self {
        Self { tar: tar::Builder::new(tar), summary, limit, report: Report::default() }
    }

    /// Adds a source that is a file with this text.
    pub fn add_text(&mut self, name: &str, text: &str) -> Result<(), Fault> {
        let mut header = Header::new_gnu();
        header.set_mode(0o644);
        header.set_size(text.len() as u64);
        header.set_mtime(std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
        writeln!(self.summary, "{name:?} {text:?}")
            .and_then(|()| {
                self.tar.append_data(&mut header, Path::new(FILES).join(name), text.as_bytes())
            })
            .context(|| format!("cannot write {name:?}"))
    }

    /// Ends the tar.
    pub fn finish(self) -> Result<Report, Fault> {
        self.tar.into_inner().and_then(|to| to.flush()).context(|| "cannot write the sources")?;
        Ok(self.report)
    }

    fn append(
        &mut self,
        mut header: Header,
        stat: &Stat,
        to: &Path,
        data: impl Read,
    ) -> io::Result<()> {
        let size = header.size()?;
        writeln!(self.summary, "{to:?} {:o} {size}", stat.st_mode)?;
        header.set_mtime(stat.st_mtime.max(0) as u64);
        let mut data = Tee { from: data.take(size), to: self.summary };
        self.tar.append_data(&mut header, to, &mut data)?;
        match data.from.limit() {
            0 => Ok(()),
            _ => Err(io::Error::other("it has changed as it was read")),
        }
    }

    fn append_link(&mut self, mut header: Header, to: &Path, target: &Path) -> io::Result<()> {
        writeln!(self.summary, "{to:?} -> {target:?}")?;
        header.set_entry_type(EntryType::Symlink);
        // `append_link` would tidy a short target.
        match header.set_link_name_literal(target.as_os_str().as_bytes()) {
            Ok(()) => self.tar.append_data(&mut header, to, io::empty()),
            Err(_) => self.tar.append_link(&mut header, to, target),
        }
    }

    fn append_attributes(&mut self, file: &File) -> io::Result<()> {
        let attributes = attributes::read(file)?;
        let named = attributes.iter().filter_map(|(name, value)| {
            // A reader could take what follows a newline for further records.
            let name =
                name.to_str().filter(|it| !it.contains(['=', '\n']) && !value.contains(&b'\n'))?;
            Some((format!("{PAX_PREFIX}{name}"), value))
        });
        let records: Vec<_> = named.collect();
        self.tar
            .append_pax_extensions(records.iter().map(|(key, value)| (key.as_str(), &value[..])))
    }
}

struct Tee<'a, R> {
    from: io::Take<R>,
    to: &'a mut dyn Write,
}

impl<R: Read> Read for Tee<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.from.read(buffer)?;
        self.to.write_all(&buffer[..length]).map(|()| length)
    }
}
