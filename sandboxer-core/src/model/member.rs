//! Someone who shares a sandbox with its owner.

use serde::{Deserialize, Serialize};

/// Someone whom the owner has made a driver.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Member {
    /// Any text of 1 to 256 bytes.
    pub name: String,
    /// Whether the member may name another `user`.
    pub sudo: bool,
    /// The member's own account, where the backend has accounts.
    pub user: Option<String>,
}
