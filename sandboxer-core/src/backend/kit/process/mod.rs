//! What the backends share whose guest is a process of this machine: `namespace`, `bwrap` and `local`.

mod cgroups;
mod diagnosis;
pub mod isolated;
mod layout;
mod own_paths;
mod read_only;
mod storage;
mod system;
pub mod toolchains;
mod unmount;

use std::ffi::OsString;
use std::path::PathBuf;

use sandboxer_guest::plan::launch::{Isolation, Launch};
pub use storage::{Storage, remove_image_files};
pub use system::name_files;
use unmount::HeldMounts;

use super::launcher::{self, Launched};
use crate::backend::{Created, Purpose, SandboxContext};
use crate::image::Store;
use crate::profile::Limits;
use crate::state::ProcessStamp;
use crate::{Reachability, Result};

/// Makes the sandbox's folders, for `owner` if the workload is not this user on the host.
pub fn create(context: &SandboxContext, owner: Option<u32>) -> Result<Created> {
    let storage = Storage::of(context);
    storage.create(owner)?;
    Ok(Created { host_workspace: Some(storage.workspace), ..Created::default() })
}

/// What the launcher is to start, with no limits yet.
pub fn launch_of(env: &[(&str, &dyn AsRef<std::ffi::OsStr>)]) -> Launch {
    let env = env.iter().map(|(name, value)| (name.to_string(), OsString::from(value)));
    Launch::new(env.collect())
}

/// Starts a guest. One for work is put under the profile's limits, and listens in the sandbox's folder.
pub async fn start(
    backend: &str,
    context: &SandboxContext,
    purpose: Purpose,
    mut launch: Launch,
    isolate: impl FnOnce() -> Result<Isolation>,
) -> Result<Launched> {
    let mut limits = &Limits::default();
    let mut reading = None;
    match purpose {
        Purpose::Work => {
            limits = &context.profile().limits;
            launch.dir = Some(context.dir().into());
        }
        Purpose::ReadFiles => reading = Some(Storage::of(context).hold().await?),
    }
    let program = context.state_dir().guest()?;
    let command = cgroups::prepare(context, limits, &program, &mut launch)?;
    let launched = launcher::launch_for(Some(context), command, launch, isolate).await;
    let launched =
        launched.map_err(|error| diagnosis::explain(backend, &program, cgroups::explain(error)))?;
    match reading {
        Some(lock) => Ok(Launched { transport: launched.transport.holding(lock), ..launched }),
        None => Ok(launched),
    }
}

/// Kills a guest that is a PID 1.
pub async fn kill(context: &SandboxContext) -> Result<()> {
    let _mounts = HeldMounts::of(context);
    launcher::kill(context).await
}

/// Kills such a guest, and removes all that its sandbox has.
pub async fn kill_and_remove(context: &SandboxContext) -> Result<()> {
    // Until the files are gone, so that the sync does not write them first.
    let _mounts = HeldMounts::of(context);
    launcher::kill(context).await?;
    if context.profile().image.is_some() {
        let _alone = Storage::of(context).alone().await;
        remove_image_files(&Store(context.state_dir().clone()), context.dir()).await?;
    }
    remove(context).await
}

/// Removes the cgroups and the folders of a sandbox that has been stopped.
pub async fn remove(context: &SandboxContext) -> Result<()> {
    cgroups::remove(context).await?;
    Storage::of(context).remove().await
}

pub fn reachability(context: &SandboxContext) -> Reachability {
    Reachability {
        pid: context.handle::<ProcessStamp>().map(|guest| guest.pid),
        workspace_dir: Some(Storage::of(context).workspace),
        ..Reachability::default()
    }
}

pub fn host_folders(context: &SandboxContext) -> Option<[PathBuf; 4]> {
    let Storage { workspace, is_bound, home, tmp, var_tmp, .. } = Storage::of(context);
    // The upper folder of an overlay must not be changed while that is mounted.
    (!is_bound && context.lower_layer().is_none()).then_some([workspace, home, tmp, var_tmp])
}
