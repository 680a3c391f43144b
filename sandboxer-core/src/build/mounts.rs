//! `RUN --mount`.

use std::collections::BTreeMap;

use sandboxer_guest::layer::Placement;
use sandboxer_guest::plan::launch::{Volume, VolumeSource};
use serde_json::{Value, json};

use super::context::Wanted;
use super::copy::{Input, parse_mode};
use super::stage::Current;
use super::{Builder, failed};
use crate::Result;
use crate::image::StepWork;
use crate::state::Lock;

pub struct Mount {
    pub target: String,
    is_writable: bool,
    content: Content,
    owner: Option<String>,
    mode: Option<u32>,
}

enum Content {
    /// A copy, so what is written there is thrown away.
    Bind(Input),
    /// It has this id.
    Cache(String),
    Empty,
}

impl Mount {
    /// A read-only file with this text.
    pub fn of_script(target: &str, input: Input) -> Self {
        let content = Content::Bind(input);
        Self { target: target.into(), is_writable: false, content, owner: None, mode: Some(0o755) }
    }

    /// All that matters of it, for a step's key. What a cache holds does not.
    pub fn summary(&self) -> Value {
        let content = match &self.content {
            Content::Bind(input) => input.summary(),
            Content::Cache(id) => json!({ "cache": id }),
            Content::Empty => Value::Null,
        };
        json!([self.target, self.is_writable, content, self.owner, self.mode])
    }
}

impl Builder<'_> {
    /// Reads the value of a `--mount`.
    pub(super) async fn mount(&mut self, text: &str, current: &Current) -> Result<Mount> {
        let text = current.scope().expand(text).map_err(failed)?;
        let mut fields: BTreeMap<_, _> =
            text.split(',').map(|field| field.split_once('=').unwrap_or((field, "true"))).collect();
        let mut take = |names: &[&'static str]| {
            names.iter().filter_map(|name| fields.remove(name)).next_back()
        };
        let kind = take(&["type"]).unwrap_or("bind");
        let target = take(&["target", "dst", "destination"]);
        let writable = take(&["rw", "readwrite"]).map(|it| it == "true");
        let writable = writable.or(take(&["ro", "readonly"]).map(|it| it != "true"));
        if !matches!(kind, "bind" | "cache" | "tmpfs") {
            return Err(failed(format!("a mount of the type {kind:?} is not supported")));
        }
        let target = current.draft.absolute(target.ok_or_else(|| failed("a mount has no target"))?);
        let target = target.trim_end_matches('/').to_owned();
        if target.is_empty() {
            return Err(failed("nothing can be mounted at /").with_hint("set a WORKDIR first"));
        }

        let is_writable = writable.unwrap_or(kind != "bind");
        let mut mount =
            Mount { target, is_writable, content: Content::Empty, owner: None, mode: None };
        match kind {
            "bind" => {
                let wanted = vec![Wanted::Pattern(take(&["source", "src"]).unwrap_or(".").into())];
                mount.content =
                    Content::Bind(self.input(take(&["from"]), wanted, false, current).await?);
            }
            "cache" => {
                // Each step has a cache to itself, which meets every kind of sharing.
                take(&["sharing"]);
                let owner = [take(&["uid"]), take(&["gid"])].map(|id| id.unwrap_or("0")).join(":");
                let mode = parse_mode(take(&["mode"]).unwrap_or("755"))?;
                let id = take(&["id"]).unwrap_or(&mount.target);
                mount.content = Content::Cache(format!("{id} {owner} {mode:o}"));
                (mount.owner, mount.mode) = (Some(owner), Some(mode));
            }
            _ => mount.mode = Some(0o1777),
        }
        match fields.into_keys().next() {
            Some(name) => {
                Err(failed(format!("{name:?} is not supported in a mount of the type {kind}")))
            }
            None => Ok(mount),
        }
    }

    /// Makes what is to be mounted. The locks keep other steps from its caches.
    pub(super) async fn volumes(
        &self,
        mounts: &[Mount],
        work: &mut StepWork,
    ) -> Result<(Vec<Volume>, Vec<Lock>)> {
        // In one order for all builds, or two could each wait for a cache that the other has.
        let mut in_order: Vec<_> = mounts.iter().collect();
        in_order.sort_by_key(|mount| match &mount.content {
            Content::Cache(id) => Some(id),
            _ => None,
        });
        let (mut volumes, mut locks) = (Vec::new(), Vec::new());
        let mut caches = BTreeMap::new();
        for Mount { target, is_writable, content, owner, mode } in in_order {
            let folder_mode = mode.unwrap_or(0o755);
            let source = match content {
                Content::Bind(input) => {
                    let volume = work.volume()?;
                    if let [(tar, _)] = &self.tars(input, work).await?[..] {
                        let placement = Placement { mode: *mode, ..Placement::default() };
                        work.note_omitted(volume.fill(tar, placement).await?);
                    }
                    if !volume.is_filled() {
                        return Err(failed(format!("there is nothing to mount at {target:?}")));
                    }
                    volume.source()
                }
                Content::Empty => {
                    let volume = work.volume()?;
                    volume.leave_empty(None, folder_mode).await?;
                    volume.source()
                }
                Content::Cache(id) if caches.contains_key(id) => VolumeSource::clone(&caches[id]),
                Content::Cache(id) => {
                    let (volume, lock) = work.cache(id).await?;
                    locks.push(lock);
                    if !volume.is_filled() {
                        volume.leave_empty(owner.clone(), folder_mode).await?;
                    }
                    caches.entry(id).or_insert(volume.source()).clone()
                }
            };
            volumes.push(Volume { source, target: target.clone(), is_writable: *is_writable });
        }
        // A folder comes before the mounts in it.
        volumes.sort_by_key(|volume| volume.target.len());
        Ok((volumes, locks))
    }
}
