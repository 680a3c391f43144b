//! What a backend decides about a sandbox before it makes anything.

use std::path::{Path, PathBuf};

use sandboxer_guest::plan::WORKDIR;
use sandboxer_guest::plan::launch::Volume;
use serde::{Deserialize, Serialize};

use super::{HostTools, Service};
use crate::model::Ids;

/// A backend's reading of a profile. It is stored, so every later start of the sandbox has the same.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Plan {
    /// The users that can exist inside.
    #[serde(default)]
    pub ids: Ids,
    /// The Linux capabilities that root has inside, without `CAP_`, or `ALL`.
    #[serde(default)]
    pub capabilities: Vec<String>,
    /// Whether set-user-id programs work inside.
    #[serde(default)]
    pub setuid: bool,
    /// The workspace's path inside, where commands start.
    pub workdir: PathBuf,
    /// For the sandbox of one step of a build: what is mounted in it. It has no workspace, and gets no file
    /// that its command does not make.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) build_step: Option<Vec<Volume>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) service: Option<Box<Service>>,
    #[serde(default, skip_serializing_if = "HostTools::is_empty")]
    pub(crate) tools: HostTools,
}

impl Plan {
    /// What is mounted in its image.
    pub(crate) fn volumes(&self) -> &[Volume] {
        let of_a_service = self.service.as_ref().map(|service| &service.volumes);
        self.build_step.as_ref().or(of_a_service).map_or(&[], Vec::as_slice)
    }

    /// Whether some of the workspace is not the image's, nor the sandbox's own.
    pub(crate) fn has_volume_in_workspace(&self) -> bool {
        let mut targets = self.volumes().iter().map(|volume| Path::new(&volume.target));
        targets.any(|target| target.starts_with(&self.workdir) || self.workdir.starts_with(target))
    }
}

/// One user with no capabilities, in `/workspace`.
impl Default for Plan {
    fn default() -> Self {
        Self {
            ids: Ids::Single,
            capabilities: Vec::new(),
            setuid: false,
            workdir: WORKDIR.into(),
            build_step: None,
            service: None,
            tools: HostTools::default(),
        }
    }
}
