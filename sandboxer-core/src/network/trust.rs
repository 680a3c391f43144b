//! Reading `network.ca_files`.

use std::fs;
use std::path::Path;

use sandboxer_guest::wire::{SYSTEM_BUNDLES, Trust};

use crate::Result;
use crate::profile::Profile;

/// For all of the files together. They travel in one request.
const MAX_BYTES: u64 = 2 << 20;

/// The certificates for a guest of this profile, if it names any.
pub fn trust(profile: &Profile) -> Result<Option<Trust>> {
    let mut added = String::new();
    for path in &profile.network.ca_files {
        added += &certificates(path, MAX_BYTES.saturating_sub(added.len() as u64)).map_err(|cause| {
            profile.mistake("network.ca_files", format!("{path:?} {cause}")).with_hint(
                "name files of certificates in PEM; `openssl x509 -inform der -in FILE` converts one",
            )
        })?;
    }
    let of_the_host =
        || SYSTEM_BUNDLES.iter().find_map(|it| certificates(it.as_ref(), 1 << 20).ok());
    Ok((!added.is_empty()).then(|| Trust { added, fallback: of_the_host().unwrap_or_default() }))
}

/// The certificates in a file, and nothing else of it: it may hold a private key too.
fn certificates(path: &Path, max_bytes: u64) -> Result<String, String> {
    let unreadable = |error| format!("cannot be read: {error}");
    let metadata = fs::metadata(path).map_err(unreadable)?;
    if !metadata.is_file() {
        return Err("is not a file".into());
    } else if metadata.len() > max_bytes {
        return Err(format!("is too large: the files may have {} MiB together", MAX_BYTES >> 20));
    }
    let blocks = pem::parse_many(fs::read(path).map_err(unreadable)?);
    let mut blocks = blocks.map_err(|error| format!("is damaged: {error}"))?;
    blocks.retain(|block| block.tag() == "CERTIFICATE");
    if blocks.is_empty() {
        return Err("holds no certificate in PEM".into());
    }
    let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    Ok(pem::encode_many_config(&blocks, config))
}
