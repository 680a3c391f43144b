//! Writing layers as one tar of the OCI image specification.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;
use tar::{EntryType, Header};

use super::attributes::{self, PAX_PREFIX};
use super::merge::{Found, Merge, Node, Visitor};
use super::{Amount, OPAQUE, Owners, Report, WHITEOUT};
use crate::error::{Context, Fault};

/// Writes the merged layers to `to`. A tar has no holes, so those count against `limit`.
pub fn pack(layers: Merge, to: impl Write, owners: Owners, limit: Amount) -> Result<Report, Fault> {
    let tar = tar::Builder::new(to);
    let mut packer =
        Packer { tar, first_names: HashMap::new(), owners, limit, report: Report::default() };
    layers.walk(&mut packer)?;
    packer.tar.into_inner().and_then(|mut to| to.flush()).context(|| "cannot write the layer")?;
    Ok(packer.report)
}

struct Packer<W: Write> {
    tar: tar::Builder<W>,
    /// Of the files that have several.
    first_names: HashMap<(u64, u64), PathBuf>,
    owners: Owners,
    limit: Amount,
    report: Report,
}

impl<W: Write> Packer<W> {
    /// Adds what an entry's own header has no room for: its attributes, and the fraction of its time.
    fn extend(&mut self, node: &Node, file: impl AsFd) -> io::Result<()> {
        let time = format!("{}.{:09}", node.stat.st_mtime, node.stat.st_mtime_nsec);
        let mut records = vec![("mtime".to_owned(), time.into_bytes())];
        for (name, value) in attributes::read(file)? {
            // Some readers, the tar library among them, take a newline for the end of a record. What follows
            // could pass for the entry's path.
            match name
                .to_str()
                .filter(|name| !name.contains(['=', '\n']) && !value.contains(&b'\n'))
            {
                Some(name) => records.push((format!("{PAX_PREFIX}{name}"), value)),
                None => self.report.omit(node.path),
            }
        }
        self.tar
            .append_pax_extensions(records.iter().map(|(key, value)| (key.as_str(), &value[..])))
    }

    fn add_link(&mut self, mut header: Header, path: &Path, target: &Path) -> io::Result<()> {
        // `append_link` would tidy a short target.
        match header.set_link_name_literal(target.as_os_str().as_bytes()) {
            Ok(()) => self.tar.append_data(&mut header, path, io::empty()),
            Err(_) => self.tar.append_link(&mut header, path, target),
        }
    }
}

impl<W: Write> Visitor for Packer<W> {
    fn visit(&mut self, node: &Node) -> io::Result<()> {
        let path = node.path;
        let is_fifo = FileType::from_raw_mode(node.stat.st_mode) == FileType::Fifo;
        // A tar has no sockets, and would take such a name for a whiteout.
        if matches!(node.found, Found::Special) && !is_fifo
            || path.iter().any(|name| name.as_bytes().starts_with(WHITEOUT))
        {
            self.report.omit(path);
            return Ok(());
        }
        if let Some(first) = node.inode().and_then(|inode| self.first_names.get(&inode)).cloned() {
            return self.add_link(header(node, self.owners, EntryType::Link), path, &first);
        }
        self.first_names.extend(node.inode().map(|inode| (inode, path.into())));
        let size = if let Found::File(_) = node.found { node.stat.st_size as u64 } else { 0 };
        self.report.count(size, self.limit).map_err(io::Error::other)?;
        let mut plain = header(node, self.owners, EntryType::Regular);
        match &node.found {
            Found::Whiteout => {
                let name = [WHITEOUT, node.name.as_bytes()].concat();
                self.tar.append_data(
                    &mut plain,
                    path.with_file_name(OsStr::from_bytes(&name)),
                    io::empty(),
                )
            }
            Found::Folder { parts, is_opaque } => {
                self.extend(node, &parts[0])?;
                self.tar.append_data(
                    &mut header(node, self.owners, EntryType::Directory),
                    path,
                    io::empty(),
                )?;
                if *is_opaque {
                    self.tar.append_data(&mut plain, path.join(OPAQUE), io::empty())?;
                }
                Ok(())
            }
            Found::File(file) => {
                self.extend(node, file)?;
                plain.set_size(size);
                self.tar.append_data(&mut plain, path, file.take(size))
            }
            Found::Link(target) => {
                self.add_link(header(node, self.owners, EntryType::Symlink), path, target)
            }
            Found::Special => self.tar.append_data(
                &mut header(node, self.owners, EntryType::Fifo),
                path,
                io::empty(),
            ),
        }
    }
}

fn header(Node { stat, found, .. }: &Node, owners: Owners, kind: EntryType) -> Header {
    let owner = found.owner(stat, owners);
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(stat.st_mode & 0o7777);
    header.set_uid(owner.uid.into());
    header.set_gid(owner.gid.into());
    header.set_mtime(stat.st_mtime.max(0) as u64);
    header.set_size(0);
    header
}
