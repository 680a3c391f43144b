//! A sandbox whose root is an image.

use sandboxer_guest::plan::launch::{ANCHOR, HOSTNAME, ImageRoot, Isolation, Launch};
use serde::{Deserialize, Serialize};

use super::NAME;
use crate::backend::kit::process::{self, Storage, isolated};
use crate::backend::kit::{image, launcher};
use crate::backend::{Created, Ids, Purpose, SandboxContext, Started};
use crate::host::ids;
use crate::image::{Intake, Root, Stack, Store, Workspace};
use crate::profile::{IdsChoice, NetworkMode};
use crate::state::{Durability, ProcessStamp};
use crate::{Error, ErrorCode, Result};

#[derive(Serialize, Deserialize)]
struct Handle {
    /// Flattened, since the launcher reads the whole handle as the guest's stamp.
    #[serde(flatten)]
    guest: Option<ProcessStamp>,
    root: String,
}

/// The handle of a root that has not been started yet.
pub fn handle_of(root: &Root) -> serde_json::Value {
    serde_json::json!(Handle { guest: None, root: root.name() })
}

pub fn store(context: &SandboxContext) -> Store {
    Store(context.state_dir().clone())
}

pub fn root(context: &SandboxContext) -> Result<Root> {
    let missing = || Error::new(ErrorCode::NotReady, "the sandbox has no files yet");
    Ok(Root::at(
        store(context),
        context.dir(),
        &context.handle::<Handle>().ok_or_else(missing)?.root,
    ))
}

pub fn workspace(context: &SandboxContext) -> Workspace<'_> {
    Workspace {
        path: &context.plan().workdir,
        has_repo: context.source().is_some(),
        kept_from: None,
    }
}

pub async fn create(context: &SandboxContext) -> Result<Created> {
    let store = store(context);
    let profile = context.profile();
    let intake = Intake::for_choice(context.plan().ids.into(), context.listener.clone())?;
    let _shared = store.share().await?;
    let stack = match context.snapshot() {
        Some(storage) => with_ids(Stack::read(&storage.path())?, &store, &intake).await?,
        None => {
            let digest = store
                .obtain(profile.image.as_deref().unwrap_or_default(), profile.pull, &intake)
                .await?;
            let mut stack = Stack::of_image(&store, digest, &intake).await?;
            stack.start_has_base = !context.copy.is_pending();
            stack
        }
    };
    let config = store.config(&stack.files.image)?;
    let workdir = match context.plan().build_step {
        Some(_) => "/".into(),
        None => image::workdir(context, config.workdir())?,
    };
    let workspace = Workspace { path: &workdir, ..workspace(context) };
    let root =
        Root::new(store.clone(), context.dir(), &stack, workspace, Durability::Unsynced).await?;
    Storage::of(context)
        .create_beside_image((stack.ids.users[0].first, stack.ids.groups[0].first))?;

    let mut warnings = Vec::new();
    if let (IdsChoice::Auto, true) = (profile.ids, context.plan().ids == Ids::Single)
        && let Err(error) = ids::range()
    {
        warnings.push(format!(
            "only one user exists inside, so `chown`, `su` and most of apt will fail; {error}; the fix: {}",
            error.hint().unwrap_or_default()
        ));
    }
    let omits = store.unnamed(&stack.files.image)?.omits;
    if !omits.is_empty() {
        warnings.push(format!("these devices, or extended attributes of these files, are left out of the image: {omits:?}"));
    }
    let handle = handle_of(&root);
    Ok(Created {
        handle,
        workdir: Some(workdir),
        image_command: config.command(),
        warnings,
        ..Created::default()
    })
}

/// A snapshot's stack, for a sandbox with the ids of `intake`. The store must be shared.
pub async fn with_ids(stack: Stack, store: &Store, intake: &Intake) -> Result<Stack> {
    let kinds = [&stack.ids, &intake.ids].map(ids::kind_of);
    // A range that has grown since still holds the old one.
    if kinds[0] == kinds[1] {
        return Ok(stack);
    }
    if stack.files.saved.is_empty() {
        return Stack::of_image(store, stack.files.image, intake).await;
    }
    if !kinds.contains(&Ids::Single) {
        let image = store.add_unnamed(stack, intake.clone()).await?;
        return Stack::of_image(store, image, intake).await;
    }
    let message = format!("the snapshot's files have the owners of ids = \"{}\"", kinds[0]);
    Err(Error::new(ErrorCode::Unsupported, message)
        .with_hint("set that, or `commit` its sandbox and use the image"))
}

pub async fn start(context: &SandboxContext, purpose: Purpose) -> Result<Started> {
    let store = store(context);
    let (stack, files) = match (purpose, context.snapshot()) {
        (Purpose::Work, _) => {
            if launcher::has_started(context) {
                launcher::kill(context).await?;
            }
            root(context)?.for_work(workspace(context)).await?
        }
        (Purpose::ReadFiles, None) => root(context)?.for_reading()?,
        (Purpose::ReadFiles, Some(storage)) => {
            let stack = Stack::read(&storage.path())?;
            let files = stack.for_reading(&store, None);
            (stack, files)
        }
    };
    let config = store.config(&stack.files.image)?;
    let share_network = purpose == Purpose::Work && context.network() == NetworkMode::Open;
    let user = context.profile().user.as_deref().unwrap_or(config.user());
    let state = context.state_dir();
    let relative =
        |path: std::path::PathBuf| path.strip_prefix(state.path()).unwrap_or(&path).into();
    let service = context.plan().service.as_deref();
    let hostname = service.map_or(HOSTNAME, |service| &service.hostname);
    let texts = process::name_files(share_network, service).map(|(path, text)| (path.into(), text));
    let root = ImageRoot {
        sole_user: (ids::kind_of(&stack.ids) == Ids::Single).then(|| user.into()),
        mapping: ids::mapping(stack.ids)?,
        workdir: context.plan().workdir.clone().into(),
        state_dir: state.path().into(),
        guest: relative(state.guest()?),
        root: files,
        anchor: relative(context.dir().join(ANCHOR)),
        shm: Storage::of(context).shm.map(relative),
        is_bare: context.plan().build_step.is_some(),
        hostname: hostname.into(),
        folders: service.map(|service| service.folders.clone()).unwrap_or_default(),
        volumes: context.plan().volumes().into(),
        texts: texts.into(),
        share_network,
    };
    let env = [("HOSTNAME", hostname)].into_iter().chain(config.env());
    let env = env.map(|(name, value)| (name.into(), value.into())).collect();
    let isolate = || Ok(Isolation::Image(root.into()));
    let mut started =
        isolated::start_confined(NAME, context, purpose, Launch::new(env), isolate).await?;
    if purpose == Purpose::Work {
        started.handle["root"] = self::root(context)?.name().into();
        started.image_user = Some(config.user().into());
        started.enforced.ids = Some(context.plan().ids);
        started.enforced.image = Some(stack.files.image.to_string());
    }
    Ok(started)
}
