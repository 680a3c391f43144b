//! The rules of a profile that its types do not express.

use std::path::{Component, PathBuf};

use super::{Limits, MAX_OUTPUT, Profile};
use crate::model::format_duration;
use crate::{Error, Result};

const MAX_CONCURRENT: u32 = 1024;

/// Whether `id` has the form `[a-z0-9][a-z0-9._/-]*`.
pub fn is_route(id: &str) -> bool {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    id.starts_with(plain) && id.chars().all(|c| plain(c) || "._/-".contains(c))
}

/// Whether an environment can hold a variable of this name.
pub fn is_variable_name(name: &[u8]) -> bool {
    !name.is_empty() && !name.contains(&b'=') && !name.contains(&0)
}

/// Whether `user` could be `NAME`, `UID`, `NAME:GROUP` or `UID:GID`.
pub fn is_account(user: &str) -> bool {
    let is_part =
        |part: &str| !part.is_empty() && !part.contains(|c: char| c.is_control() || c == ':');
    user.len() <= 256 && user.splitn(2, ':').all(is_part)
}

/// An engine would take a leading dash for a flag. The rest is for it to judge.
fn is_image(image: &str) -> bool {
    !image.is_empty() && !image.starts_with('-') && !image.contains(char::is_control)
}

impl Profile {
    /// Validates the profile, and normalises the backend's name and the paths.
    pub(super) fn check(&mut self, backends: &[&str]) -> Result<()> {
        let typed = self.backend.strip_prefix("ext.").unwrap_or(&self.backend);
        let choices = || ["auto"].iter().chain(backends).copied();
        let unknown = || self.origin.unknown(&["backend"], "backend", typed, choices());
        self.backend =
            choices().find(|name| super::lenient::is_same(typed, name)).ok_or_else(unknown)?.into();
        self.read_only = self
            .read_only
            .iter()
            .map(|path| self.host_path("read_only", path))
            .collect::<Result<_>>()?;
        self.capabilities = self.capability_names()?;
        if let Some(dir) = &self.workspace.dir {
            let dir =
                super::as_workdir(dir).map_err(|cause| self.mistake("workspace.dir", cause))?;
            self.workspace.dir = Some(dir);
        }
        super::excludes(&self.workspace.exclude)
            .map_err(|cause| self.mistake("workspace.exclude", cause))?;
        super::excludes(&self.workspace.include)
            .map_err(|cause| self.mistake("workspace.include", cause))?;

        if self.ttl > self.max_ttl {
            let cause =
                format!("is longer than max_ttl, which is {}", format_duration(self.max_ttl));
            return Err(self.mistake("ttl", cause).with_hint("raise max_ttl as well"));
        }
        if let Some(name) = self.env.keys().find(|name| !is_variable_name(name.as_bytes())) {
            return Err(self.mistake("env", format!("{name:?} cannot be the name of a variable")));
        }
        if let Some(route) = self.credentials.routes.iter().find(|route| !is_route(route)) {
            let cause = format!("{route:?} is not of the form [a-z0-9][a-z0-9._/-]*");
            return Err(self.mistake("credentials.routes", cause));
        }

        let (exec, Limits { memory, cpus, pids, disk, shm, .. }) = (&self.exec, &self.limits);
        let positive = "must be more than zero";
        let rules = [
            ("ttl", !self.ttl.is_zero(), positive),
            ("setup", self.setup.iter().all(|argv| !argv.is_empty()), "holds an empty command"),
            ("exec.timeout", !exec.timeout.is_zero(), positive),
            ("exec.max_output", exec.max_output <= MAX_OUTPUT, "must be at most 1GiB"),
            (
                "exec.max_concurrent",
                (1..=MAX_CONCURRENT).contains(&exec.max_concurrent),
                "must be from 1 to 1024",
            ),
            // The guest and an engine's runtime need this much to start.
            (
                "limits.memory",
                memory.is_none_or(|bytes| bytes >= 16 << 20),
                "must be at least 16MiB",
            ),
            (
                "limits.cpus",
                cpus.is_none_or(|cpus| (0.01..=4096.0).contains(&cpus)),
                "must be from 0.01 to 4096",
            ),
            (
                "limits.pids",
                pids.is_none_or(|pids| (10..=4_000_000).contains(&pids)),
                "must be from 10 to 4000000",
            ),
            ("image", self.image.as_deref().is_none_or(is_image), "is not the name of an image"),
            (
                "user",
                self.user.as_deref().is_none_or(is_account),
                "is not the name or the id of an account",
            ),
            ("limits.disk", *disk != Some(0), positive),
            (
                "limits.shm",
                shm.is_none_or(|bytes| (1 << 20..=1 << 50).contains(&bytes)),
                "must be from 1MiB to 1024TiB",
            ),
            ("exec.max_background", exec.max_background <= MAX_CONCURRENT, "must be at most 1024"),
        ];
        rules
            .iter()
            .find(|(_, holds, _)| !holds)
            .map_or(Ok(()), |(key, _, cause)| Err(self.mistake(key, cause)))
    }

    pub(crate) fn host_path(&self, key: &str, path: &std::path::Path) -> Result<PathBuf> {
        let expanded = crate::model::at_home(path);
        if !expanded.is_absolute() || expanded.components().any(|part| part == Component::ParentDir)
        {
            let cause = format!("{path:?} must start with / or ~/ and hold no ..");
            return Err(self.mistake(key, cause));
        }
        Ok(expanded.components().collect())
    }

    /// An `invalid_profile` error about the dotted `key`, with its line.
    pub(crate) fn mistake(&self, key: &str, cause: impl std::fmt::Display) -> Error {
        self.origin.mistake(&key.split('.').collect::<Vec<_>>(), cause)
    }
}
