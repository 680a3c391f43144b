//! Git's formats: the repositories that a diff reads, and the patch that it writes.

mod base85;
pub mod branches;
pub mod encoding;
pub mod marks;
pub mod patch;
mod reftable;
pub mod repository;
