//! What an image's configuration means for a sandbox, on whichever backend it runs.

use std::path::{Path, PathBuf};

use sandboxer_guest::plan::WORKDIR;

use crate::backend::SandboxContext;
use crate::profile::as_workdir;
use crate::{Error, ErrorCode, Result};

/// The workspace's folder, for [`Created::workdir`](crate::backend::Created::workdir).
///
/// That is the profile's `workspace.dir`, which a fork or a restore always has. Without one it is
/// `/workspace` if there is a repo, and else the image's `WORKDIR`.
pub fn workdir(context: &SandboxContext, image_workdir: Option<&str>) -> Result<PathBuf> {
    if let Some(dir) = &context.profile().workspace.dir {
        return Ok(dir.clone());
    }
    let own = Path::new("/").join(image_workdir.unwrap_or_default());
    if context.source().is_some() || own.parent().is_none() {
        return Ok(WORKDIR.into());
    }
    as_workdir(&own).map_err(|cause| {
        Error::new(ErrorCode::Unsupported, format!("cannot use the image's WORKDIR: {cause}"))
            .with_hint("name another folder in `workspace.dir`")
    })
}

/// The error of an engine that lacks an image, and may not pull it.
pub fn not_pulled(engine: &str, image: &str) -> Error {
    Error::new(ErrorCode::ImageNotFound, format!("{engine} does not have the image {image:?}"))
        .with_hint(format!("`{engine} pull` it, or set pull = \"missing\""))
}
