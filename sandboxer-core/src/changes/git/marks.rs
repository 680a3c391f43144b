//! What a base knows of a repository besides its refs. The marks are stored among the refs, under names
//! with a `~`, which no ref has.

use sandboxer_guest::tree::bundle::Blob;
use sandboxer_guest::tree::inventory::Kind;

use super::Refs;
use super::repository::git_file;
use crate::Result;
use crate::changes::Baseline;
use crate::changes::view::View;
use crate::workspace::git::object::is_id;
use crate::workspace::git::subfolder::SOURCE_FILE;

/// The branch that is checked out. It is empty if `HEAD` is detached.
pub const HEAD: &str = "~head";
/// The same in the source, which differs if `setup` has checked out another.
pub const SOURCE_HEAD: &str = "~source-head";
/// For a subfolder: the commit of the enclosing repository that the base stands for.
pub const SOURCE_COMMIT: &str = "~source";
/// The offset and the length of git's index in the base's bundle, and the commit that was checked out.
pub const INDEX: &str = "~index";

/// The refs among `refs`, without the marks.
pub fn real(refs: &Refs) -> impl Iterator<Item = (&String, &String)> {
    refs.iter().filter(|(name, _)| !name.starts_with('~'))
}

/// The commit that is checked out, by the mark `head`.
pub fn checked_out<'a>(refs: &'a Refs, head: &str) -> Option<&'a String> {
    let branch = refs.get(head)?;
    refs.get(if branch.is_empty() { "HEAD" } else { branch })
}

/// The value of [`HEAD`] for the text of a `HEAD` file. With a reftable, that file names `.invalid`.
pub fn head(text: &[u8]) -> Option<String> {
    let text = str::from_utf8(text).ok()?.trim();
    let branch = text.strip_prefix("ref: refs/heads/").filter(|branch| *branch != ".invalid");
    branch.or(is_id(text).then_some("")).map(String::from)
}

/// The marks of the repository at `top`, but for its index. `before_setup` are those that it had then.
pub fn read(view: &mut View, top: &[u8], before_setup: Option<&Refs>) -> Result<Refs> {
    let mut marks = Refs::new();
    if let Some(head) = head(&git_file(view, top, "HEAD", 4096)?) {
        let in_source = before_setup.and_then(|marks| marks.get(HEAD)).unwrap_or(&head);
        marks.insert(SOURCE_HEAD.into(), in_source.clone());
        marks.insert(HEAD.into(), head);
    }
    if top.is_empty() {
        let commit = String::from_utf8(git_file(view, top, SOURCE_FILE, 4096)?).ok();
        marks.extend(commit.filter(|id| is_id(id)).map(|id| (SOURCE_COMMIT.into(), id)));
    }
    Ok(marks)
}

/// Notes that `blob` of the base is the index that goes with `refs`.
pub fn note_index(refs: &mut Refs, blob: Blob) {
    let commit = checked_out(refs, HEAD).map_or("", String::as_str);
    let mark = format!("{} {} {commit}", blob.offset, blob.length);
    refs.insert(INDEX.into(), mark);
}

/// Git's index as a base has it.
pub struct Index {
    pub bytes: Vec<u8>,
    /// The commit that was checked out with it. It is empty if there was none.
    pub commit: String,
}

impl Baseline {
    /// The index of the repository whose refs in this base are `refs`, if it was kept.
    pub fn git_index(&self, refs: &Refs) -> Result<Option<Index>> {
        let parse = |mark: &str| {
            let mut words = mark.split(' ');
            let offset = words.next()?.parse().ok()?;
            let length = words.next()?.parse().ok()?;
            Some((Blob { kind: Kind::File, offset, length }, words.next()?.to_owned()))
        };
        let found = refs.get(INDEX).and_then(|mark| parse(mark));
        let Some(((blob, commit), contents)) = found.zip(self.contents.as_ref()) else {
            return Ok(None);
        };
        let mut bytes = Vec::new();
        contents.read(blob, |chunk| bytes.extend_from_slice(chunk))?;
        Ok(Some(Index { bytes, commit }))
    }
}
