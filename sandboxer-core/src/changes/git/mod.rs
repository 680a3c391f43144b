//! Git's formats: the repositories that a diff reads, and the patch that it writes.

mod base85;
pub mod branches;
pub mod encoding;
pub mod marks;
pub mod patch;
mod reftable;
pub mod repository;

use std::collections::BTreeMap;

/// The id of each [`Branch`](branches::Branch) of a repository, by its name.
pub(crate) type Refs = BTreeMap<String, String>;
