//! What a sandbox's record keeps of its container.

use serde::{Deserialize, Serialize};

use super::creation;
use crate::backend::SandboxContext;
use crate::state::ProcessStamp;

#[derive(Default, Serialize, Deserialize)]
pub struct Handle {
    /// Flattened, since the launcher reads the whole handle as the shim's stamp.
    #[serde(flatten)]
    pub shim: Option<ProcessStamp>,
    pub guest: Option<ProcessStamp>,
    /// The engine's id for the container. A record of version 1 has none.
    pub container: Option<String>,
    /// The `USER` of its image, until the first start has reported that.
    pub image_user: Option<String>,
    /// Whether it has the network of `setup`, and not the sandbox's own.
    #[serde(default)]
    pub is_for_setup: bool,
}

/// The handle of a container that has not been started yet.
impl From<creation::Prepared> for Handle {
    fn from(prepared: creation::Prepared) -> Self {
        Self {
            container: Some(prepared.id),
            image_user: Some(prepared.image_user),
            ..Self::default()
        }
    }
}

/// The container that has the sandbox's files. In a rollback, another can still have its name.
pub fn container_of(context: &SandboxContext) -> String {
    let noted = context.handle::<Handle>().and_then(|handle| handle.container);
    noted.unwrap_or_else(|| context.id().to_string())
}
