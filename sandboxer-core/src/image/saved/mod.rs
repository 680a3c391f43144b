//! Image archives, as an engine's `save` writes them.

pub mod archive;
mod layers;
mod screen;

pub(crate) use screen::ImageScreen;
