//! Work on files that have an image's owners, which the guest's role `layers` does.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::Path;
use std::time::Duration;

use sandboxer_guest::error::{Context, Fault, FaultKind};
use sandboxer_guest::layer::{self, Merge, Report};
use sandboxer_guest::plan::ids::IdMap;
use sandboxer_guest::plan::layers::{LayerJob, Layers, RootFs, Task};
use serde::{Deserialize, Serialize};

use super::store::{make_folder, read_json, write_json};
use super::{Store, VERSION};
use crate::host::{Tool, ids};
use crate::state::{Durability, IMAGES, pid_scope, remove_tree};
use crate::task::blocking;
use crate::{Error, ErrorCode, Result};

const TIME_LIMIT: Duration = Duration::from_secs(24 * 3600);
/// How often a removal is tried. A helper that has just been cancelled may still be writing.
const REMOVALS: u32 = 5;
const PROBE: &str = "overlay.json";

/// Whether overlays worked in the store, when it was on this device in this boot.
#[derive(PartialEq, Serialize, Deserialize)]
struct Probe {
    version: u32,
    boot_id: String,
    device: u64,
    works: bool,
}

/// Makes a folder that belongs to the root of an image with these ids.
pub fn make_tree(path: &Path, ids: &IdMap) -> Result<()> {
    let made = fs::create_dir(path)
        .and_then(|()| chown(path, Some(ids.users[0].first), Some(ids.groups[0].first)))
        .and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o755)));
    Ok(made.context(|| format!("cannot make {path:?}"))?)
}

impl Store {
    pub(super) async fn run(&self, ids: &IdMap, task: Task, stdin: Option<File>) -> Result<Report> {
        let state_dir = self.0.path().to_string_lossy().into();
        let job = LayerJob { mapping: ids::mapping(ids.clone())?, state_dir, task };
        let guest = self.0.guest()?;
        let tool = Tool { program: guest.clone(), guest, env: Vec::new() };
        let job = serde_json::json!(job).to_string();
        let mut subprocess = tool.subprocess(["layers", &job]).limit(TIME_LIMIT).cancellable();
        if let Some(file) = stdin {
            subprocess = subprocess.stdin(file);
        }
        let answer = subprocess.run().await?;
        let answer = serde_json::from_str::<Result<Report, Fault>>(&answer);
        match answer.map_err(|error| Error::new(ErrorCode::Internal, error.to_string()))? {
            Err(fault)
                if fault.message.contains("namespace") && fault.kind != FaultKind::Invalid =>
            {
                let error = Error::from(fault).reword(ErrorCode::BackendUnavailable, str::to_owned);
                Err(error
                    .with_hint("`sandboxer doctor namespace` says how to allow user namespaces"))
            }
            answer => Ok(answer?),
        }
    }

    /// Removes whatever is at `path`, whichever of an image's users owns it.
    pub async fn remove(&self, path: &Path) -> Result<()> {
        let mut attempt = 1;
        loop {
            let owned = path.to_owned();
            let removed = match blocking(move |_| remove_tree(&owned)).await {
                Err(denied) if denied.code() == ErrorCode::PermissionDenied => {
                    let ids = ids::range().map_err(|error| error.because(denied.message()))?;
                    self.run(&ids, Task::Remove(self.relative(path)), None).await.map(drop)
                }
                removed => removed,
            };
            if removed.is_ok() || attempt == REMOVALS {
                return removed;
            }
            tokio::time::sleep(Duration::from_millis(10) * attempt).await;
            attempt += 1;
        }
    }

    /// The bytes in a tree. Most can be read without the helper.
    pub(super) async fn measure(&self, ids: &IdMap, tree: &Path) -> Result<u64> {
        let layers = vec![File::open(tree).context(|| format!("cannot read {tree:?}"))?.into()];
        let merge = Merge { layers, keeps_marks: true, only: None };
        let report = match blocking(move |_| Ok(layer::measure(merge)?)).await {
            Err(error) if error.code() == ErrorCode::PermissionDenied => {
                let layers =
                    Layers { trees: vec![self.relative(tree)], keeps_marks: true, only: None };
                self.run(ids, Task::Measure(layers), None).await
            }
            report => report,
        };
        Ok(report?.amount.bytes)
    }

    /// Whether an overlay can have its upper folder here. It cannot on another overlay, or on NFS.
    pub(super) async fn has_overlays(&self, ids: &IdMap) -> Result<bool> {
        let images = self.0.make(IMAGES)?;
        let device = images.metadata().context(|| format!("cannot read {images:?}"))?.dev();
        let (boot_id, _) = pid_scope().context(|| "cannot read /proc")?;
        let known = || {
            let probe = read_json::<Probe>(&images.join(PROBE)).ok().flatten();
            probe.filter(|it| it.device == device && it.boot_id == boot_id).map(|it| it.works)
        };
        if let Some(works) = known() {
            return Ok(works);
        }
        let staging = self.staging(PROBE).await?;
        let probed = async {
            if let Some(works) = known() {
                return Ok(works);
            }
            let works = self.try_an_overlay(ids, staging.path()).await?;
            let probe = Probe { version: VERSION, boot_id: boot_id.clone(), device, works };
            write_json(&images.join(PROBE), &probe, Durability::Unsynced).map(|()| works)
        };
        let probed = probed.await;
        staging.remove().await;
        probed
    }

    async fn try_an_overlay(&self, ids: &IdMap, folder: &Path) -> Result<bool> {
        make_folder(folder)?;
        let make =
            |name| make_tree(&folder.join(name), ids).map(|()| self.relative(&folder.join(name)));
        let root = RootFs::Overlay {
            lower: vec![make("lower")?],
            upper: make("upper")?,
            work: make("work")?,
        };
        match self.run(ids, Task::Probe(root), None).await {
            Ok(_) => Ok(true),
            Err(error) if matches!(error.code(), ErrorCode::Io | ErrorCode::PermissionDenied) => {
                tracing::info!(%error, "images will be copied");
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }
}
