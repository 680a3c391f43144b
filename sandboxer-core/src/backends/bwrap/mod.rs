//! The `bwrap` backend: bubblewrap builds the sandbox.

mod plan;

use std::path::{Path, PathBuf};

use async_trait::async_trait;
use sandboxer_guest::plan::launch::{Access, Content, Isolation, Layout, Mount};

use crate::backend::kit::process::{self, Storage, isolated};
use crate::backend::{Backend, Capability, Created, Plan, Purpose, SandboxContext, Started};
use crate::profile::Profile;
use crate::{Reachability, Result};

const NAME: &str = "bwrap";

pub struct Bwrap;

#[async_trait]
impl Backend for Bwrap {
    fn name(&self) -> &str {
        NAME
    }

    fn capabilities(&self) -> &[Capability] {
        isolated::CAPABILITIES
    }

    async fn plan(&self, profile: &Profile) -> Result<Plan> {
        plan::plan(profile)
    }

    async fn create(&self, context: &SandboxContext) -> Result<Created> {
        isolated::create(context)
    }

    async fn start(&self, context: &SandboxContext, purpose: Purpose) -> Result<Started> {
        isolated::start(NAME, context, purpose, |layout| isolate(context, layout)).await
    }

    async fn stop(&self, context: &SandboxContext) -> Result<()> {
        process::kill(context).await
    }

    async fn remove(&self, context: &SandboxContext) -> Result<()> {
        process::kill_and_remove(context).await
    }

    fn reachability(&self, context: &SandboxContext) -> Reachability {
        process::reachability(context)
    }

    fn host_folders(&self, context: &SandboxContext) -> Option<[PathBuf; 4]> {
        process::host_folders(context)
    }
}

fn isolate(context: &SandboxContext, mut layout: Layout) -> Result<Isolation> {
    let program = plan::program(context.profile())?;
    let storage = Storage::of(context);
    // A tmpfs with no size could take half of the host's memory.
    if storage.shm.is_none() && !can_size_tmpfs(&program) {
        let folder = storage.shm_on_disk(layout.host_id)?;
        let content = Content::Host(folder.into(), Access::Write);
        layout.mounts.insert(0, Mount { target: "/dev/shm".into(), content });
    }
    Ok(Isolation::Bwrap { program: program.into(), layout })
}

/// Whether it has `--size`. Asking it would cost a process at each create.
fn can_size_tmpfs(bubblewrap: &Path) -> bool {
    let program = std::fs::read(bubblewrap).unwrap_or_default();
    let mut strings = program.split(|byte| *byte == 0);
    strings.any(|string| string.ends_with(b"--size"))
}
