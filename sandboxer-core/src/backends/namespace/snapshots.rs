//! Snapshots of an image's whole filesystem, as layers.

use std::path::{Path, PathBuf};

use async_trait::async_trait;
use sandboxer_guest::plan::launch::Volume;
use serde_json::Value;

use super::OnImage;
use super::driver::{self, handle_of, root, store, workspace};
use crate::backend::{Layered, SandboxContext, Saved, SnapshotStorage, Snapshots};
use crate::image::{Intake, Root, Stack, Store, Workspace};
use crate::model::Listener;
use crate::state::Durability;
use crate::{Error, ErrorCode, Result, SnapKind};

fn store_of(storage: &SnapshotStorage) -> Store {
    Store(storage.state_dir().clone())
}

/// `volumes` are mounted in its sandbox, and are no part of it.
fn saved(stack: &Stack, storage: &SnapshotStorage, volumes: &[Volume]) -> Saved {
    let omits = volumes.iter().map(|volume| volume.target.clone().into()).collect();
    Saved { size: stack.size(&store_of(storage)), omits }
}

/// Makes the root that is to take over. The record that names it is synced, and so is its stack.
async fn stage(context: &SandboxContext, stack: &Stack, workspace: Workspace<'_>) -> Result<Value> {
    let root =
        Root::new(store(context), context.dir(), stack, workspace, Durability::OldOrNew).await?;
    Ok(handle_of(&root))
}

#[async_trait]
impl Snapshots for OnImage {
    fn kind(&self) -> SnapKind {
        SnapKind::Filesystem
    }

    async fn save(&self, context: &SandboxContext, storage: &SnapshotStorage) -> Result<Saved> {
        Ok(saved(
            &root(context)?.copy_to(&storage.path()).await?,
            storage,
            context.plan().volumes(),
        ))
    }

    async fn stage_rollback(
        &self,
        context: &SandboxContext,
        storage: &SnapshotStorage,
    ) -> Result<Value> {
        let mut stack = root(context)?.stack()?;
        let store = store(context);
        let intake = Intake::with_ids(stack.ids.clone(), Listener::default());
        let _shared = store.share().await?;
        let target = driver::with_ids(Stack::read(&storage.path())?, &store, &intake).await?;
        if (&target.ids, target.is_overlay) != (&stack.ids, stack.is_overlay) {
            let message =
                "the snapshot was taken with another range of ids, or on another filesystem";
            return Err(Error::new(ErrorCode::Unsupported, message)
                .with_hint("create a new sandbox from it"));
        }
        stack.files = target.files;
        stage(context, &stack, workspace(context)).await
    }

    async fn finish_rollback(&self, context: &SandboxContext) -> Result<()> {
        let own = root(context)?.name();
        for other in
            Root::all(&store(context), context.dir()).into_iter().filter(|root| root.name() != own)
        {
            other.remove().await?;
        }
        Ok(())
    }

    async fn discard(&self, storage: &SnapshotStorage) -> Result<()> {
        Stack::release(&store_of(storage), &storage.path()).await
    }

    async fn export(&self, storage: &SnapshotStorage, to: &Path) -> Result<()> {
        store_of(storage).save_stack(Stack::read(&storage.path())?, to.into()).await
    }

    async fn import(
        &self,
        storage: &SnapshotStorage,
        from: &Path,
        max_bytes: u64,
    ) -> Result<Saved> {
        let store = store_of(storage);
        let intake = Intake::new(Some(max_bytes), Listener::default())?;
        let _shared = store.share().await?;
        let stack =
            Stack::of_image(&store, store.import_unnamed(from, &intake).await?, &intake).await?;
        stack.hold(&store, &storage.path(), Durability::Unsynced).await?;
        Ok(saved(&stack, storage, &[]))
    }
}

#[async_trait]
impl Layered for OnImage {
    fn shared_base(&self, context: &SandboxContext) -> Result<PathBuf> {
        let user = context.profile().user.as_deref();
        Ok(root(context)?.stack()?.shared_base(&store(context), &context.plan().workdir, user))
    }

    async fn mark_start(&self, context: &SandboxContext) -> Result<()> {
        root(context)?.mark_start().await
    }

    fn start_has_base(&self, context: &SandboxContext) -> Result<bool> {
        Ok(root(context)?.stack()?.start_has_base)
    }

    async fn stage_start(&self, context: &SandboxContext) -> Result<Value> {
        let current = root(context)?;
        let mut stack = current.stack()?;
        stack.files = stack.start.clone();
        let kept_from = (!stack.start_has_base).then_some(&current);
        stage(context, &stack, Workspace { kept_from, ..workspace(context) }).await
    }

    async fn move_files(
        &self,
        context: &SandboxContext,
        storage: &SnapshotStorage,
    ) -> Result<Saved> {
        Ok(saved(
            &root(context)?.move_to(&storage.path()).await?,
            storage,
            context.plan().volumes(),
        ))
    }
}
