//! What a compose file asks to have mounted: `volumes`, `tmpfs`, `configs` and `secrets`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sandboxer_guest::error::Context;

use super::fields::{self, Fields};
use crate::compose::absolute;
use crate::{Error, ErrorCode, Result};

const MAX_MOUNTS: usize = 128;
/// Every sandbox has its own of these.
const RESERVED: [&str; 5] = ["/proc", "/sys", "/etc/hosts", "/etc/hostname", "/etc/resolv.conf"];

pub struct Mount {
    /// Absolute, with no `..` and no slash at its end.
    pub target: String,
    pub source: Source,
    pub is_writable: bool,
    /// Whether a new volume gets what the image has there.
    pub copies_image: bool,
}

/// Mounts with equal sources show the same files, unless those are in memory.
#[derive(Clone, PartialEq)]
pub enum Source {
    Volume(String),
    Bind(PathBuf),
    /// A config or a secret.
    File {
        content: Content,
        owner: String,
        mode: u32,
    },
    Tmpfs {
        size: Option<u64>,
        mode: u32,
    },
}

#[derive(Clone, PartialEq)]
pub enum Content {
    Path(PathBuf),
    /// Many services may have the same one.
    Text(Arc<str>),
}

/// What the top of the file defines.
pub struct Sources {
    volumes: Vec<String>,
    /// By section and name.
    files: BTreeMap<(&'static str, String), Content>,
}

impl Sources {
    pub fn read(top: &mut Fields) -> Result<Self> {
        let mut sources = Self { volumes: Vec::new(), files: BTreeMap::new() };
        for (name, mut fields) in top.tables("volumes")? {
            fields.skip(&["driver"]);
            fields.finish()?;
            sources.volumes.push(name);
        }
        for section in ["configs", "secrets"] {
            for (name, mut fields) in top.tables(section)? {
                let content = match fields.text("file")? {
                    Some(path) => Content::Path(path.into()),
                    None => Content::Text(fields.text("content")?.unwrap_or_default().into()),
                };
                fields.finish()?;
                sources.files.insert((section, name), content);
            }
        }
        Ok(sources)
    }
}

/// The mounts of a service, each before those that lie in it.
pub fn read(service: &str, fields: &mut Fields, sources: &Sources) -> Result<Vec<Mount>> {
    let mut mounts = Vec::new();
    for volume in fields.list("volumes")? {
        mounts.push(read_volume(service, volume, sources)?);
    }
    for text in fields.texts("tmpfs")? {
        mounts.push(read_tmpfs(&text, fields)?);
    }
    for (section, folder) in [("configs", "/"), ("secrets", "/run/secrets")] {
        for mut file in fields.list(section)? {
            let name = file.required("source")?;
            let target = absolute(folder.as_ref(), &file.text("target")?.unwrap_or(name.clone()));
            let content = sources.files.get(&(section, name.clone())).cloned();
            let content =
                content.ok_or_else(|| fields.wrong(section, format!("{name:?} is not defined")))?;
            let [uid, gid] =
                [file.parsed::<u32>("uid")?, file.parsed("gid")?].map(Option::unwrap_or_default);
            let source = Source::File {
                content,
                owner: format!("{uid}:{gid}"),
                mode: file.mode("mode")?.unwrap_or(0o444),
            };
            file.finish()?;
            mounts.push(mount(&target.to_string_lossy(), source, false));
        }
    }
    if mounts.len() > MAX_MOUNTS {
        let message = format!("a service may have {MAX_MOUNTS} mounts");
        return Err(Error::new(ErrorCode::TooLarge, message));
    }
    let is_reserved =
        |target: &str| target == "/" || RESERVED.iter().any(|it| Path::new(target).starts_with(it));
    if let Some(mount) = mounts.iter().find(|mount| is_reserved(&mount.target)) {
        return Err(fields.refuse("volumes", &mount.target));
    }
    mounts.sort_by_key(|mount| mount.target.len());
    Ok(mounts)
}

fn mount(target: &str, source: Source, is_writable: bool) -> Mount {
    let target = absolute("/".as_ref(), target).to_string_lossy().into();
    Mount { target, source, is_writable, copies_image: true }
}

fn read_volume(service: &str, mut fields: Fields, sources: &Sources) -> Result<Mount> {
    fields.skip(&["consistency"]);
    let target = fields.required("target")?;
    let kind = fields.required("type")?;
    let mut options = fields.table(&kind)?;
    // No label keeps a sandbox from its files.
    options.skip(&["selinux"]);
    let source = match (kind.as_str(), fields.text("source")?) {
        ("bind", Some(path)) => {
            let may_be_missing = options.flag("create_host_path")?.unwrap_or_default();
            match Path::new(&path).canonicalize() {
                Err(error) if may_be_missing && error.kind() == std::io::ErrorKind::NotFound => {
                    Source::Bind(path.into())
                }
                real => Source::Bind(real.context(|| format!("cannot read {path:?}"))?),
            }
        }
        ("tmpfs", _) => Source::Tmpfs {
            size: options.size("size")?,
            mode: options.mode("mode")?.unwrap_or(0o1777),
        },
        (_, None) => Source::Volume(format!("{service}:{target}")),
        (_, Some(name)) if sources.volumes.contains(&name) => Source::Volume(name),
        (_, Some(name)) => {
            return Err(fields.wrong("source", format!("there is no volume {name:?}")));
        }
    };
    let is_writable = !fields.flag("read_only")?.unwrap_or_default();
    let copies_image = !options.flag("nocopy")?.unwrap_or_default();
    options.finish().and(fields.finish())?;
    Ok(Mount { copies_image, ..mount(&target, source, is_writable) })
}

/// `TARGET[:OPTION,...]`.
fn read_tmpfs(text: &str, fields: &Fields) -> Result<Mount> {
    let (target, options) = text.split_once(':').unwrap_or((text, ""));
    let (mut size, mut mode) = (None, 0o1777);
    for option in options.split(',') {
        let refused = || fields.refuse("tmpfs", option);
        match option.split_once('=').unwrap_or((option, "")) {
            ("" | "rw" | "exec" | "nosuid" | "nodev", "") => {}
            ("size", text) => size = Some(fields::size(text).map_err(|_| refused())?),
            ("mode", text) => mode = u32::from_str_radix(text, 8).map_err(|_| refused())?,
            _ => return Err(refused()),
        }
    }
    Ok(mount(target, Source::Tmpfs { size, mode }, true))
}
