//! Sandboxes' names, and finding a sandbox by what a person types.
//!
//! A name is a link, `sandboxes/names/NAME@PROJECT_HASH`, to the sandbox that last took it. It is free again
//! once that sandbox has no files.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use sandboxer_guest::error::Context;

use super::Manager;
use crate::snapshot::{Names, is_name};
use crate::state::{Folder, Lock, Record, SANDBOXES};
use crate::{Error, ErrorCode, Result, SandboxId, State};

/// The fewest digits of an id that stand for it.
const MIN_PREFIX: usize = 4;

/// Fails unless `name` can be a sandbox's name.
pub(crate) fn check_name(name: &str) -> Result<()> {
    if is_name(name) && name.parse::<SandboxId>().is_err() {
        return Ok(());
    }
    Err(Error::invalid(format!("{name:?} cannot be a sandbox's name")).with_hint(
        "use 1 to 64 of A-Za-z0-9._- that do not start with . or - and are not in the form of an id",
    ))
}

impl Manager {
    /// Gives a new sandbox the name in its record, which has been stored.
    pub async fn take_name(&self, record: &Record) -> Result<()> {
        let Some(name) = &record.name else { return Ok(()) };
        let folder = self.names_folder();
        fs::create_dir_all(&folder).context(|| format!("cannot make {folder:?}"))?;
        let _lock = Lock::on_path(&folder).await?;
        let link = self.link(name, &record.identity.project);
        if let Some(holder) = self.follow(&link) {
            let is_free = match self.describe(&holder).await {
                Ok(holder) => matches!(holder.state, State::Destroyed | State::Failed),
                Err(error) => error.code() == ErrorCode::SandboxNotFound,
            };
            if !is_free {
                let message = format!("the name {name:?} is taken by {}", holder.id());
                return Err(Error::new(ErrorCode::AlreadyExists, message).with_hint(format!(
                    "go on with `sandboxer resume {name}`, or `sandboxer destroy {name}`, or choose another name"
                )));
            }
        }
        let _ = fs::remove_file(&link);
        let made = symlink(Path::new("..").join(record.id.as_str()), &link);
        Ok(made.context(|| format!("cannot write {link:?}"))?)
    }

    /// Removes the link of a sandbox whose record is about to go, unless another has taken its name.
    pub async fn drop_name(&self, record: &Record) {
        let Some(name) = &record.name else { return };
        let link = self.link(name, &record.identity.project);
        if let Ok(_lock) = Lock::on_path(&self.names_folder()).await
            && self.follow(&link).is_some_and(|holder| *holder.id() == record.id)
        {
            let _ = fs::remove_file(link);
        }
    }

    /// The sandbox with this id, or with this name in `project`. With no project, only one may have the name.
    pub fn find(&self, id_or_name: &str, project: Option<&str>) -> Result<Folder> {
        if let Ok(id) = id_or_name.parse() {
            return Ok(self.state().folder(id));
        }
        if id_or_name.is_empty() {
            return Err(Error::new(
                ErrorCode::SandboxNotFound,
                "the sandbox's id or name is empty",
            )
            .with_hint("a variable may not be set; `sandboxer list` shows the sandboxes"));
        }
        let mut found = match project {
            _ if !is_name(id_or_name) => Vec::new(),
            Some(project) => Vec::from_iter(self.follow(&self.link(id_or_name, project))),
            None => self.named_anywhere(id_or_name),
        };
        if found.len() > 1 {
            return Err(ambiguous(id_or_name, &found));
        }
        found.pop().ok_or_else(|| {
            let place =
                project.map(|project| format!(" of the project {project:?}")).unwrap_or_default();
            let message =
                format!("there is no sandbox {id_or_name:?}{place} in {:?}", self.state().path());
            Error::new(ErrorCode::SandboxNotFound, message).with_hint(
                "`sandboxer list` shows those that exist; a group's are named GROUP-SERVICE",
            )
        })
    }

    /// As [`find`](Self::find), or else the sandbox whose id starts with these digits.
    pub fn find_abbreviated(&self, typed: &str, project: Option<&str>) -> Result<Folder> {
        let missing = match self.find(typed, project) {
            Err(error) if error.code() == ErrorCode::SandboxNotFound => error,
            found => return found,
        };
        let digits = typed.strip_prefix(SandboxId::PREFIX).unwrap_or(typed);
        let prefix = format!("{}{digits}", SandboxId::PREFIX);
        let mut found = self.state().folders()?;
        found.retain(|folder| {
            digits.len() >= MIN_PREFIX && folder.id().as_str().starts_with(&prefix)
        });
        if found.len() > 1 {
            return Err(ambiguous(typed, &found));
        }
        found.pop().ok_or(missing)
    }

    /// Those of any project that have this name. One that is destroyed counts only if all are.
    fn named_anywhere(&self, name: &str) -> Vec<Folder> {
        let start = format!("{name}@");
        let links = fs::read_dir(self.names_folder()).into_iter().flatten().flatten();
        let links = links.filter(|link| link.file_name().to_string_lossy().starts_with(&start));
        let (destroyed, others): (Vec<_>, Vec<_>) = links
            .filter_map(|link| self.follow(&link.path()))
            .partition(|folder| folder.read().is_ok_and(|record| record.state == State::Destroyed));
        if others.is_empty() { destroyed } else { others }
    }

    fn names_folder(&self) -> PathBuf {
        self.state().path().join(SANDBOXES).join("names")
    }

    fn link(&self, name: &str, project: &str) -> PathBuf {
        self.names_folder().join(Names::of_label(name, Some(project)))
    }

    /// `None` if there is no such link, or its sandbox has been collected.
    fn follow(&self, link: &Path) -> Option<Folder> {
        let id = fs::read_link(link).ok()?.file_name()?.to_str()?.parse().ok()?;
        Some(self.state().folder(id)).filter(|folder| folder.path().exists())
    }
}

fn ambiguous(typed: &str, found: &[Folder]) -> Error {
    let mut ids: Vec<_> = found.iter().map(|folder| folder.id().as_str()).collect();
    ids.sort();
    Error::invalid(format!("{typed:?} could be any of {}", ids.join(", ")))
        .with_hint("give the whole id")
}
