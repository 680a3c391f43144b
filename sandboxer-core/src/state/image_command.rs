//! What an image says to run.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// What `command = "image"` runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ImageCommand {
    /// The image's `ENTRYPOINT`, and then its `CMD`.
    pub argv: Vec<String>,
    /// The image's `WORKDIR`, where the command starts wherever the workspace is.
    pub cwd: PathBuf,
}

impl ImageCommand {
    /// The command of an image with this configuration, if it names one.
    pub fn new(entrypoint: &[String], cmd: &[String], workdir: Option<&str>) -> Option<Self> {
        // `ENTRYPOINT [""]` is how an image takes back that of its base.
        let entrypoint = if entrypoint == [""] { &[] } else { entrypoint };
        let argv = [entrypoint, cmd].concat();
        let cwd = Path::new("/").join(workdir.unwrap_or_default());
        (!argv.is_empty()).then_some(Self { argv, cwd })
    }
}
