//! The git repositories of the host: reading them, running git in them, and what a copy gets of them.

pub mod borrowed;
pub mod config;
pub mod index;
pub mod object;
pub mod program;
pub mod repositories;
pub mod secrets;
pub mod settings;
pub mod subfolder;
