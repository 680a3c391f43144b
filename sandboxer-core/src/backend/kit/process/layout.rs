//! The one description of an isolated sandbox's filesystem, for `namespace` and `bwrap` alike.

mod bound;
mod masks;
pub mod tools;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sandboxer_guest::error::Context;
use sandboxer_guest::plan::WORKDIR;
use sandboxer_guest::plan::launch::{Access, Content, GUEST_PATH, Layers, Layout, Mount};

use super::own_paths::{HOME, OWN, clash};
use super::storage::Storage;
use super::{read_only, system};
use crate::backend::{Purpose, SandboxContext};
use crate::host::{SYSTEM_PATHS, unprivileged_id};
use crate::profile::{NetworkMode, Profile};
use crate::state::remove_tree;
use crate::{Error, ErrorCode, Result, workspace};

/// It names the keys of the workload's host user, which for an ordinary caller are the caller's.
const KEYS: &str = "/proc/keys";

/// Fails unless the workspace can be mounted at `dir`.
pub fn check_workdir(profile: &Profile, dir: &Path) -> Result<()> {
    let system = SYSTEM_PATHS.iter().chain(&["/etc"]).chain(&OWN).map(Path::new);
    let mut taken = system.chain(profile.read_only.iter().map(PathBuf::as_path));
    match taken
        .find(|path| path.starts_with(dir) || dir.starts_with(path) && *path != Path::new(WORKDIR))
    {
        _ if dir == Path::new(WORKDIR) => Ok(()),
        None => Ok(()),
        Some(path) => Err(profile
            .mistake(
                "workspace.dir",
                format!("{dir:?} cannot be the workspace: the sandbox has its own {path:?}"),
            )
            .with_hint("choose a folder such as /app, or use an image")),
    }
}

pub fn build(
    context: &SandboxContext,
    guest: &Path,
    purpose: Purpose,
    warnings: &mut Vec<String>,
) -> Result<Layout> {
    let storage = Storage::of(context);
    let host_id = unprivileged_id()?;
    let state_dirs = context.state_dir().with_neighbours();
    if storage.is_bound {
        workspace::bound::check(&storage.workspace, &state_dirs)?;
    }
    read_only::make_masks_possible(context.profile(), &state_dirs)?;
    let state_dirs: Vec<_> =
        state_dirs.iter().filter_map(|path| path.canonicalize().ok()).collect();
    let access =
        if storage.is_bound && host_id.is_some() { Access::WriteAsOwner } else { Access::Write };
    let share_network = purpose == Purpose::Work && context.network() == NetworkMode::Open;

    let workdir = &context.plan().workdir;
    let own = || Content::Host(storage.workspace.clone().into(), access);
    let (workspace, alias) = match context.lower_layer() {
        Some(lower) => {
            let upper = storage.workspace.clone().into();
            let work = storage.overlay_work(host_id)?.into();
            (
                Content::Layers(Layers { lower: lower.into(), upper, work, borrowed_at: None }),
                Content::Again(workdir.into()),
            )
        }
        None => (own(), own()),
    };

    let mut mounts = system::mounts(share_network);
    if host_id.is_none() {
        mounts.extend(masks::private_files(&mounts, &context.profile().read_only));
    }
    mounts.extend(masks::boot_options(context)?);
    mounts.extend(masks::logins(context, &mounts, &context.profile().read_only));
    mounts.extend([
        host(GUEST_PATH, guest, Access::Read),
        Mount { target: workdir.into(), content: workspace },
        host(HOME, &storage.home, Access::Write),
        host("/tmp", &storage.tmp, Access::Write),
        host("/var/tmp", &storage.var_tmp, Access::Write),
    ]);
    if !workdir.starts_with(WORKDIR) {
        mounts.push(Mount { target: WORKDIR.into(), content: Content::Link(workdir.into()) });
    }
    mounts.extend(storage.shm.iter().map(|folder| host("/dev/shm", folder, Access::Write)));
    if host_id.is_none() && Path::new(KEYS).exists() {
        mounts.push(host(KEYS, "/dev/null".as_ref(), Access::Read));
    }
    let mut layout = Layout { mounts, share_network, host_id };

    let mut read_only = Vec::new();
    if purpose == Purpose::Work {
        let mut extra = tools::mounts(context, host_id, &state_dirs, warnings)?;
        for path in &context.profile().read_only {
            let real = read_only::resolve(context, "read_only", path, &state_dirs)?;
            extra.push(host(path, &real, Access::Read));
            read_only.push(real);
        }
        // Scripts of a virtualenv, and editable installs, hold the source's absolute path.
        if let Some(source) = context.source().filter(|source| source != workdir) {
            if can_alias(source, context.profile())
                && !source.starts_with(workdir)
                && !workdir.starts_with(source)
            {
                extra.push(Mount { target: source.into(), content: alias });
            } else {
                warnings.push(format!(
                    "the workspace does not also appear at {source:?}, which the sandbox needs for itself; \
                     move the repo if its files refer to that path"
                ));
            }
        }
        extra.sort_by_key(|mount| Path::new(&mount.target).components().count());
        extra.into_iter().try_for_each(|mount| add(&mut layout, mount, &storage))?;
    }
    for state in &state_dirs {
        hide(&mut layout, state);
    }
    if storage.is_bound {
        bound::guard(&mut layout, context, &storage.workspace, &read_only)?;
    }
    if access == Access::WriteAsOwner
        && storage.workspace.metadata().is_ok_and(|it| it.mode() & 0o2000 != 0)
    {
        warnings.push(
            "`chmod` will fail on set-group-id folders, since root's workload may set no such mode; \
             run as the folder's owner"
                .into(),
        );
    }
    Ok(layout)
}

fn host(target: impl AsRef<Path>, source: &Path, access: Access) -> Mount {
    Mount { target: target.as_ref().into(), content: Content::Host(source.into(), access) }
}

/// Whether the workspace can also appear at `source`. Inside itself, it would leave a mount point.
fn can_alias(source: &Path, profile: &Profile) -> bool {
    clash(source).is_none()
        && !source.starts_with(WORKDIR)
        && !SYSTEM_PATHS.iter().any(|system| source == Path::new(system))
        && !profile.read_only.iter().any(|path| path == source)
}

/// Adds a mount of the caller's, whose target may lie within an earlier one.
fn add(layout: &mut Layout, mount: Mount, storage: &Storage) -> Result<()> {
    let target = Path::new(&mount.target);
    let mut earlier = layout.mounts.iter().rev();
    let outer =
        earlier.find_map(|outer| Some((&outer.content, target.strip_prefix(&outer.target).ok()?)));
    match (outer, &mount.content) {
        (Some((Content::Host(folder, Access::Write | Access::WriteAsOwner), below)), _) => {
            if let (Content::Again(destination), Some(above)) = (&mount.content, below.parent()) {
                // Bubblewrap makes this one a link, and that of an earlier start is in its way.
                refuse_links(folder.as_ref(), above, target)?;
                let link = Path::new(folder).join(below);
                if link.read_link().is_ok_and(|it| it == Path::new(destination)) {
                    remove_tree(&link)?;
                }
            }
            if storage.is_private(folder.as_ref()) {
                clear_the_way(folder.as_ref(), below)?;
            }
            refuse_links(folder.as_ref(), below, target)?;
        }
        (Some((Content::Layers(layers), below)), _) if layers.upper != storage.workspace => {
            clear_the_way(layers.upper.as_ref(), below)?
        }
        (Some((Content::Layers(_) | Content::Again(_), _)), _) => {
            let message = format!("cannot mount {target:?} inside a layered workspace");
            return Err(Error::new(ErrorCode::Unsupported, message)
                .with_hint("use workspace.mode = \"copy\""));
        }
        // The path is there already. If it is a link, what is missing is the place that it leads to.
        (Some((Content::Host(..) | Content::Link(_), _)), Content::Host(real, Access::Read))
            if target.canonicalize().is_ok_and(|own| own == Path::new(real)) =>
        {
            let is_link = *real != mount.target && clash(real.as_ref()).is_none();
            return if is_link {
                add(layout, host(real, real.as_ref(), Access::Read), storage)
            } else {
                Ok(())
            };
        }
        _ => {}
    }
    layout.mounts.push(mount);
    Ok(())
}

/// Older releases of bubblewrap follow links while the host's tree is still in reach, so one that a
/// workload has left on the way to a mount point could have them make files on the host.
fn refuse_links(folder: &Path, below: &Path, target: &Path) -> Result<()> {
    let mut path = PathBuf::from(folder);
    for name in below {
        path.push(name);
        if path.is_symlink() {
            let message = format!("cannot mount {target:?}: {name:?} on the way to it is a link");
            return Err(Error::new(ErrorCode::BackendFailed, message));
        }
    }
    Ok(())
}

/// Renames a link that a workload has left on the way to a mount point, which must not keep it from starting again.
fn clear_the_way(folder: &Path, below: &Path) -> Result<()> {
    let mut path = PathBuf::from(folder);
    for name in below {
        path.push(name);
        if path.is_symlink() {
            let aside =
                path.with_extension(format!("moved-{:08x}", crate::model::random()? as u32));
            std::fs::rename(&path, aside).context(|| format!("cannot move {path:?}"))?;
        }
    }
    Ok(())
}

/// Masks the state directory wherever a mount shows it: it holds every sandbox's files and socket.
fn hide(layout: &mut Layout, state: &Path) {
    let mut index = 0;
    while let Some(mount) = layout.mounts.get(index) {
        index += 1;
        if let Content::Host(source, _) = &mount.content
            && let Ok(below) = state.strip_prefix(source)
        {
            let target = Path::new(&mount.target).join(below).into();
            layout.mounts.insert(index, Mount { target, content: Content::Mask });
        }
    }
}
