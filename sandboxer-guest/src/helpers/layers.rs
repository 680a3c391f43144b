//! The role `layers`: see [`crate::plan::layers`].

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter};
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{AtFlags, CWD};
use rustix::process::{Resource, Rlimit};
use rustix::thread::UnshareFlags;

use super::launch::ids;
use super::launch::overlay::{Folders, Fsync, STAGE, make_private};
use crate::error::{Context, Fault, FaultKind};
use crate::init::ids_of;
use crate::layer::{self, Merge, Output, Owners, Report, Selection};
use crate::owner::{self, Owner};
use crate::plan::layers::{LayerJob, Layers, RootFs, Task};
use crate::role::{Args, usage};
use crate::sys;
use crate::tree::{self, Force};

const BUFFER: usize = 256 << 10;

pub fn run(mut args: Args) -> Result<(), Fault> {
    let job = serde_json::from_slice(args.required()?.as_encoded_bytes()).map_err(|_| usage())?;
    serde_json::to_writer(io::stdout(), &work(job)).context(|| "cannot answer")?;
    io::Write::flush(&mut io::stdout()).context(|| "cannot answer")
}

fn work(LayerJob { mapping, state_dir, task }: LayerJob) -> Result<Report, Fault> {
    rustix::process::chdir(&state_dir).context(|| "cannot enter the state directory")?;
    // A walk holds a descriptor for each layer at each depth.
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let output = match &task {
        Task::Pack { to, .. } | Task::PackStep { to, .. } | Task::Select { to, .. } => {
            Some(File::create_new(to).context(|| format!("cannot write {to:?}"))?)
        }
        _ => None,
    };
    // A root caller keeps its own id until `assume`, and with it the way through the state directory.
    ids::enter(&mapping, 0)?;
    let owners = mapping.ids.owners();
    match task {
        Task::Unpack { to, limit } => {
            enter(&to)?;
            if owners == Owners::Remembered {
                must_remember()?;
            }
            let mut tar = BufReader::with_capacity(BUFFER, io::stdin().lock());
            let report = layer::unpack(&mut tar, "/".as_ref(), owners, limit)?;
            // The host hashes all of it, also what follows the last entry.
            io::copy(&mut tar, &mut io::sink()).context(|| "cannot read the layer")?;
            Ok(report)
        }
        Task::Copy { from, to, limit } => {
            let to = open(&to)?;
            layer::copy(merge(from)?, to, limit)
        }
        Task::Pack { from, limit, .. } => layer::pack(
            merge(from)?,
            BufWriter::with_capacity(BUFFER, output.ok_or_else(usage)?),
            owners,
            limit,
        ),
        Task::Select { from, patterns, limit, .. } => {
            let layers = merge(Layers { trees: from, keeps_marks: false, only: None })?.layers;
            let mut tar = BufWriter::with_capacity(BUFFER, output.ok_or_else(usage)?);
            select(
                Selection::new(layers, None).with_owners(owners),
                &patterns,
                Output::new(&mut tar, &mut io::sink(), limit),
            )
        }
        Task::Place { to, placement, limit } => {
            enter(&to)?;
            let owner = placement.owner.as_deref().map(ids_of).transpose()?;
            let tar = BufReader::with_capacity(BUFFER, io::stdin().lock());
            layer::place(tar, "/".as_ref(), &placement, owner, owners, limit)
        }
        Task::PackStep { from, stubs, limit, .. } => {
            let tar = BufWriter::with_capacity(BUFFER, output.ok_or_else(usage)?);
            layer::pack(top_without(merge(from)?, &stubs)?, tar, owners, limit)
        }
        Task::Measure(layers) => layer::measure(merge(layers)?),
        Task::Remove(path) => {
            tree::remove(CWD, path.as_ref(), Force::Yes)
                .context(|| format!("cannot remove {path:?}"))?;
            Ok(Report::default())
        }
        Task::Probe(root) => probe(&root).map(|()| Report::default()),
    }
}

fn select(
    mut selection: Selection,
    patterns: &[String],
    mut output: Output,
) -> Result<Report, Fault> {
    for pattern in patterns {
        for source in selection.find(pattern)? {
            selection.write(&source, &mut output)?;
        }
    }
    output.finish()
}

/// The top one of the layers, once the mount points at `stubs` are out of it.
fn top_without(mut layers: Merge, stubs: &[String]) -> Result<Merge, Fault> {
    let top = layers.layers.pop().ok_or_else(usage)?;
    for path in stubs {
        let lower = layers.layers.iter().map(OwnedFd::try_clone).collect::<io::Result<_>>();
        lower
            .and_then(|lower| layer::remove_stub(&top, lower, layers.keeps_marks, path.as_ref()))
            .context(|| format!("cannot remove the mount point {path:?}"))?;
    }
    Ok(Merge { layers: vec![top], ..layers })
}

fn open(path: &str) -> Result<OwnedFd, Fault> {
    tree::open_folder(CWD, path).context(|| format!("cannot open the layer {path:?}"))
}

/// Opens the layers, and becomes the image's root.
fn merge(Layers { trees, keeps_marks, only }: Layers) -> Result<Merge, Fault> {
    let layers = trees.iter().map(|path| open(path)).collect::<Result<_, _>>()?;
    ids::assume(0)?;
    Ok(Merge { layers, keeps_marks, only })
}

/// Makes `root` all that this process can name, and becomes the image's root.
fn enter(root: &RootFs) -> Result<(), Fault> {
    sys::unshare(UnshareFlags::NEWNS).context(|| "cannot create namespaces")?;
    make_private()?;
    let folders = Folders::open(root)?;
    ids::assume(0)?;
    folders.mount(Fsync::Ignored)?;
    let entered = rustix::process::chroot(STAGE).and_then(|()| rustix::process::chdir("/"));
    entered.context(|| "cannot enter the layer")
}

/// Fails unless the root can hold the owners of both a file and a link.
fn must_remember() -> Result<(), Fault> {
    let link = format!("/{}", tree::temporary_name().context(|| "cannot make a name")?.display());
    let owner = Owner { uid: 1, gid: 1 };
    rustix::fs::symlink("probe", &link).context(|| "cannot write in the layer")?;
    let written = owner.write(link.as_ref(), AtFlags::SYMLINK_NOFOLLOW);
    // Under `strictatime`, this writes over it.
    let _ = fs::read_link(&link);
    let is_kept = rustix::fs::lstat(&link).is_ok_and(|stat| Owner::in_time(&stat) == Some(owner));
    fs::remove_file(&link).context(|| "cannot write in the layer")?;
    let has_attributes =
        rustix::fs::getxattr("/", owner::ATTRIBUTE, &mut [0; 32]) != Err(rustix::io::Errno::NOTSUP);
    if written.is_ok() && is_kept && has_attributes {
        return Ok(());
    }
    let message = "the state directory's filesystem cannot remember owners, which ids = \"emulated\" needs; \
        set SANDBOXER_STATE_DIR to a folder on ext4, XFS or Btrfs, or set ids = \"single\"";
    Err(Fault::new(FaultKind::Unsupported, message))
}

/// Some filesystems can be mounted as an upper layer, and then take no mark of the overlay's.
fn probe(root: &RootFs) -> Result<(), Fault> {
    let RootFs::Overlay { upper, .. } = root else { return Err(usage()) };
    layer::mark_opaque(open(upper)?).context(|| "cannot mark a folder")?;
    enter(root)?;
    let written = fs::create_dir("/probe").and_then(|()| fs::remove_dir(Path::new("/probe")));
    written.context(|| "cannot write in an overlay")
}
