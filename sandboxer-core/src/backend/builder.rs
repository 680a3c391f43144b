//! What a backend can do that keeps images of its own, and has a builder for them.

use std::path::Path;

use async_trait::async_trait;

use super::StateDir;
use crate::Result;
use crate::profile::{Build, Profile};

/// The engine that a profile chooses.
pub struct Engine<'a> {
    pub state: &'a StateDir,
    pub profile: &'a Profile,
    /// Hears each line that the engine writes as it works.
    pub on_line: &'a (dyn Fn(&str) + Sync),
}

#[async_trait]
pub trait ImageBuilder: Sync {
    /// Runs the engine's builder, whose `network` is `none` or `open`. Gives the new image's id. `scratch` is an
    /// empty folder.
    async fn build(&self, engine: &Engine, build: &Build, scratch: &Path) -> Result<String>;

    /// The id of the image with this name, if the engine has it.
    async fn find_image(&self, engine: &Engine, name: &str) -> Result<Option<String>>;

    /// The same of an image that is pulled as the profile says.
    async fn obtain_image(&self, engine: &Engine, name: &str) -> Result<String>;

    /// Writes an image to a file, as `docker save` does.
    async fn save_image(&self, engine: &Engine, id: &str, to: &Path) -> Result<()>;

    /// Adds the image in such a file.
    async fn load_image(&self, engine: &Engine, from: &Path) -> Result<()>;
}
