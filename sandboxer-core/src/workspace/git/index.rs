//! The paths in git's index (`gitformat-index`, versions 2 to 4), and nothing else of it.

use std::collections::BTreeSet;

/// The size limit of one index file, and of the expanded paths of all indexes together.
pub const MAX_INDEX: usize = 256 << 20;

const STAT_BYTES: usize = 40;
const NAME_LENGTH: u16 = 0xfff;
const EXTENDED: u16 = 0x4000;

pub struct Tracked(BTreeSet<Vec<u8>>);

impl Tracked {
    /// An index that cannot be parsed tracks nothing. The paths' length is taken from `budget`.
    pub fn parse(index: &[u8], budget: &mut usize) -> Self {
        // The file does not say which hash its repository uses.
        Self(
            [20, 32]
                .into_iter()
                .find_map(|hash_bytes| paths(index, hash_bytes, budget))
                .unwrap_or_default(),
        )
    }

    /// Whether `path`, or anything below it, is tracked.
    pub fn covers(&self, path: &[u8]) -> bool {
        let folder = [path, b"/"].concat();
        self.0.contains(path)
            || self.0.range(folder.clone()..).next().is_some_and(|it| it.starts_with(&folder))
    }
}

fn paths(index: &[u8], hash_bytes: usize, budget: &mut usize) -> Option<BTreeSet<Vec<u8>>> {
    let mut rest = index.strip_prefix(b"DIRC")?;
    let version @ 2..=4 = u32::from_be_bytes(take(&mut rest)?) else { return None };
    let mut paths = BTreeSet::new();
    let mut path = Vec::new();
    for _ in 0..u32::from_be_bytes(take(&mut rest)?) {
        let before = rest.len();
        rest.split_off(..STAT_BYTES + hash_bytes)?;
        let flags = u16::from_be_bytes(take(&mut rest)?);
        rest.split_off(..if flags & EXTENDED == 0 { 0 } else { 2 })?;
        // Version 4 says how much to drop from the end of the path before.
        let kept = if version == 4 { path.len().checked_sub(varint(&mut rest)?)? } else { 0 };
        path.truncate(kept);
        let length = rest.iter().position(|byte| *byte == 0)?;
        path.extend(rest.split_off(..length)?);
        let padding = if version == 4 { 1 } else { 8 - (before - rest.len()) % 8 };
        rest.split_off(..padding)?;

        if path.is_empty() || path.len().min(NAME_LENGTH.into()) != usize::from(flags & NAME_LENGTH)
        {
            return None;
        }
        *budget = budget.checked_sub(path.len())?;
        paths.insert(path.clone());
    }
    Some(paths)
}

pub(crate) fn take<const N: usize>(rest: &mut &[u8]) -> Option<[u8; N]> {
    rest.split_off(..N)?.try_into().ok()
}

/// Seven bits a byte, most significant first, and one more for each byte that follows.
pub(crate) fn varint(rest: &mut &[u8]) -> Option<usize> {
    let mut value = 0usize;
    loop {
        let [byte] = take(rest)?;
        value += usize::from(byte & 0x7f);
        if byte < 0x80 {
            return Some(value);
        }
        value = value.checked_add(1)?.checked_mul(128)?;
    }
}
