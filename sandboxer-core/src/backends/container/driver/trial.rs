//! The trial run with which `doctor` examines an engine.

use sandboxer_guest::plan::CONTAINER_GUEST;

use super::diagnosis::explain;
use super::engine::{Engine, guest_archive};
use crate::Result;
use crate::state::StateDir;

/// Runs the guest in an image that holds nothing else, which tries the storage and the runtime.
pub async fn try_out(engine: &Engine, state: &StateDir) -> Result<()> {
    let archive = guest_archive(state)?;
    let image = format!("localhost/sandboxer-doctor:{:016x}", crate::model::random()?);
    let imported = engine.tool.subprocess(["import", "-", &image]).stdin(archive).run().await;
    imported.map_err(|error| explain(engine.kind, "import", error))?;
    let flags = [
        "run",
        "--rm",
        "--pull=never",
        "--network=none",
        "--cap-drop=ALL",
        "--security-opt=no-new-privileges",
    ];
    let ran = engine.run(flags.into_iter().chain([&image, CONTAINER_GUEST, "check"])).await;
    ran.and(engine.remove(["rmi", &image]).await)
}
