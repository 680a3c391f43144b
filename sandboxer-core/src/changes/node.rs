//! What a base knows of one path.

use sandboxer_guest::tree::bundle::Blob;
use sandboxer_guest::tree::inventory::Stamp;
use serde::{Deserialize, Serialize};

/// What was at a path. These are stored by position.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Node {
    Folder,
    Leaf(Blob, Option<Stamp>),
    /// Its contents were not kept.
    Ignored {
        is_folder: bool,
    },
    Unknown,
}
