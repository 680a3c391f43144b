//! A cluster, through `kubectl`, and a sandbox's pod in it.

pub mod cluster;
pub mod manifest;
pub mod pod;
mod status;
