//! The table `[build]`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{NetworkMode, Profile};
use crate::Result;
use crate::model::value;

/// How the image is built from a Dockerfile.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Build {
    /// The folder that `COPY` reads.
    pub context: PathBuf,
    /// The Dockerfile. A relative path starts at the context.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dockerfile: Option<PathBuf>,
    /// The stage to build. The default is the last.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
    /// The values of `ARG`s.
    #[serde(default, with = "value")]
    #[cfg_attr(feature = "schema", schemars(with = "BTreeMap<String, serde_json::Value>"))]
    pub args: BTreeMap<String, String>,
    /// What `RUN` reaches.
    #[serde(default = "internet")]
    pub network: NetworkMode,
}

fn internet() -> NetworkMode {
    NetworkMode::Internet
}

impl Build {
    pub(crate) fn of(context: PathBuf) -> Self {
        Self { context, dockerfile: None, target: None, args: BTreeMap::new(), network: internet() }
    }
}

impl Profile {
    /// Settles which of `image` and `build` counts, and makes the context's path start where it was written.
    pub(super) fn check_build(&mut self) -> Result<()> {
        let is_override = |key: &str| !self.origin.overrides[key].is_null();
        match (&self.image, &self.build, is_override("image"), is_override("build")) {
            (Some(_), Some(_), true, false) => self.build = None,
            (Some(_), Some(_), false, true) => self.image = None,
            (Some(_), Some(_), ..) => {
                return Err(
                    self.mistake("build", "takes the place of `image`; leave one of the two out")
                );
            }
            _ => {}
        }
        let Some(context) = self.build.as_ref().map(|build| &build.context) else { return Ok(()) };
        let is_in_file = self.origin.overrides["build"]["context"].is_null();
        let folder =
            self.origin.path.as_deref().and_then(|path| path.parent()).filter(|_| is_in_file);
        let context = match folder {
            _ if context.starts_with("~") => self.host_path("build.context", context)?,
            Some(folder) => folder.join(context),
            None => context.clone(),
        };
        self.build.iter_mut().for_each(|build| build.context = context.clone());
        Ok(())
    }
}
