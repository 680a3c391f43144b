//! Resolving the conflicts of a check by merging, whichever way the changes travel.

use std::collections::HashMap;
use std::path::Path;

use sandboxer_guest::error::Context;
use sandboxer_guest::tree::bundle::{Blob, Writer};
use sandboxer_guest::tree::inventory::Kind;

use super::check::{self, Found, Wanted};
use super::journal::History;
use super::merge::{MAX_TEXT, Obstacle, Text, merge};
use super::write::Checked;
use crate::changes::{Delta, Fetched, Known, Version, Versioner, View, to_path};
use crate::{Diff, Error, ErrorCode, Result};

const CANNOT_READ: &str = "cannot read the diff";

/// What the sandbox and a folder of the host last had in common.
pub struct Common<'a> {
    /// The changes of one of the two.
    pub diff: &'a Diff,
    pub history: &'a History,
    /// What an apply has left at a path since the base last moved there.
    pub applied: &'a HashMap<&'a [u8], Option<Version>>,
}

impl Common<'_> {
    pub fn version(&self, delta: &Delta) -> Result<Option<Version>> {
        match self.applied.get(&delta.path[..]) {
            Some(applied) => Ok(*applied),
            None => self.diff.version_of(delta.old),
        }
    }

    fn text(&self, delta: &Delta) -> Result<Result<Text, Obstacle>> {
        let old = match self.applied.get(&delta.path[..]) {
            Some(Some(version)) => match self.history.text_of(version)? {
                Some(bytes) => return Ok(Text::new(version.kind, bytes)),
                None => delta.old,
            },
            Some(None) => None,
            None => delta.old,
        };
        match old {
            Some(blob) => Ok(Text::read(blob, &self.diff.held.bundle).context(|| CANNOT_READ)?),
            None => Ok(Text::new(Kind::File, Vec::new())),
        }
    }
}

impl Checked {
    /// Merges each file that is a conflict. `view` shows the tree that is to be written, which a message calls
    /// `owner`. The result is a new bundle, unsealed, with all the contents that are to be written.
    pub fn merge(
        &mut self,
        common: &Common,
        view: &mut View,
        owner: &str,
        scratch: &Path,
    ) -> Result<Writer> {
        let action = || format!("cannot keep the new files in {scratch:?}");
        let mut writer = Writer::new(tempfile::tempfile_in(scratch).context(action)?);
        let bundle = &common.diff.held.bundle;
        let mut obstacles = Vec::new();
        for (wanted, found) in &mut self.files {
            if !found.is_conflict {
                if let Some((new, _)) = wanted.new.as_mut().filter(|_| found.differs) {
                    new.blob = writer.copy(new.blob, bundle).context(action)?;
                }
                continue;
            }
            let merged = match merge_one(common, view, wanted, found)? {
                Ok(merged) => merged,
                Err(obstacle) => {
                    obstacles.push(format!("{:?} ({obstacle})", to_path(&wanted.path)));
                    continue;
                }
            };
            let blob =
                Blob { kind: merged.kind, offset: writer.end(), length: merged.bytes.len() as u64 };
            writer.append(&merged.bytes).context(action)?;
            let mut versioner = Versioner::default();
            versioner.update(&merged.bytes);
            let merged = versioner.finish(merged.kind);
            if let Some((new, version)) = &mut wanted.new {
                self.unmerged.insert(wanted.path.clone(), *version);
                new.blob = blob;
                new.same_as = None;
                *version = merged;
            }
            wanted.accepts = vec![Known::from(found.version)];
            found.differs = found.version != Some(merged);
            found.is_conflict = false;
        }
        if obstacles.is_empty() {
            return Ok(writer);
        }
        let paths = check::first_few(&obstacles);
        let message = format!(
            "nothing was written: {owner} has its own changes that cannot be merged, to {paths}"
        );
        Err(Error::new(ErrorCode::Conflict, message).with_hint(
            "make each of these the same on both sides, or undo one side's change, and try again",
        ))
    }
}

fn merge_one(
    common: &Common,
    view: &mut View,
    wanted: &Wanted,
    found: &Found,
) -> Result<Result<Text, Obstacle>> {
    let delta = common.diff.delta(&wanted.path);
    let (Some(delta), Some((new, _)), Some(version)) = (delta, &wanted.new, found.version) else {
        return Ok(Err(Obstacle::NoFile));
    };
    let mut ours = Vec::new();
    // If the file has changed since the check, the step that writes will notice.
    view.fetch(std::slice::from_ref(&wanted.path), |_, fetched| {
        if let Fetched::Data(data) = fetched
            && ours.len() as u64 <= MAX_TEXT
        {
            ours.extend_from_slice(data);
        }
        Ok(())
    })?;
    let ours = Text::new(version.kind, ours);
    let theirs = Text::read(new.blob, &common.diff.held.bundle).context(|| CANNOT_READ)?;
    let base = common.text(delta)?;
    Ok(ours.and_then(|ours| merge(&base?, &ours, &theirs?)))
}
