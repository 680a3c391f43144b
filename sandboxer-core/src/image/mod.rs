//! Image archives, as an engine's `save` writes them.

pub mod archive;
mod layers;
mod screen;

pub(crate) use screen::ImageScreen;

/// The author of every layer that a sandbox commits.
pub const AUTHOR: &str = "sandboxer";
