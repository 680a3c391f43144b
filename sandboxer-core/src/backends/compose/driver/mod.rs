//! A Compose project on the SSH host: its file, its containers and its networks.

pub mod builds;
pub mod document;
pub mod environment;
pub mod file;
pub mod flavour;
pub mod health;
mod image;
pub mod names;
mod profiles;
pub mod project;
pub mod resume;
mod teardown;
