//! The refs in one file of git's `reftable` format, and nothing else of it.

use crate::workspace::git_index::{take, varint};

/// What a table says of a ref.
pub enum Value {
    Deleted,
    Object(Vec<u8>),
    Symbolic,
}

/// Gives `found` each ref's name and value, in order. `None` if the table is damaged, or its names
/// take more than `budget`.
pub fn read(table: &[u8], budget: &mut usize, mut found: impl FnMut(&[u8], Value)) -> Option<()> {
    let mut header = table.strip_prefix(b"REFT")?;
    let [version, a, b, c] = take(&mut header)?;
    let block_size = u32::from_be_bytes([0, a, b, c]) as usize;
    let header_length = if version == 1 { 24 } else { 28 };
    let hash_length = if version != 1 && table.get(24..28)? == b"s256" { 32 } else { 20 };
    // The first block starts with the file, and so holds its header.
    let mut start = 0;
    let mut at = header_length;
    while let Some(&[b'r', a, b, c]) = table.get(at..at + 4) {
        let end = start + u32::from_be_bytes([0, a, b, c]) as usize;
        let (block, restarts) = table.get(at + 4..end)?.split_last_chunk()?;
        let length = block.len().checked_sub(3 * usize::from(u16::from_be_bytes(*restarts)))?;
        let mut records = &block[..length];
        let mut name = Vec::new();
        while !records.is_empty() {
            name.truncate(varint(&mut records)?);
            let suffix_and_type = varint(&mut records)?;
            name.extend(records.split_off(..suffix_and_type >> 3)?);
            *budget = budget.checked_sub(name.len())?;
            let _update_index = varint(&mut records)?;
            let value = match suffix_and_type & 7 {
                0 => Value::Deleted,
                // The second of two hashes is that of the object which a tag points to.
                hashes @ (1 | 2) => {
                    Value::Object(records.split_off(..hashes * hash_length)?[..hash_length].into())
                }
                _ => {
                    let target_length = varint(&mut records)?;
                    records.split_off(..target_length).map(|_| Value::Symbolic)?
                }
            };
            found(&name, value);
        }
        let is_padded = table.get(end) == Some(&0);
        start = if is_padded { end.max(start + block_size) } else { end };
        at = start;
    }
    Some(())
}
