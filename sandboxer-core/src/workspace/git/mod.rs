//! Reading the git repositories of the host, without running git.

pub mod config;
pub mod index;
pub mod repositories;
pub mod secrets;
