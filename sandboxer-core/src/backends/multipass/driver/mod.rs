//! The `multipass` command, and a sandbox's instance.

pub mod client;
pub mod instance;
mod login;
