//! Starting a sandbox again on the files of a snapshot of its backend's own kind.

use std::fs::{self, File};
use std::path::PathBuf;

use async_trait::async_trait;
use sandboxer_guest::wire::Context;

use super::{Provisioned, Shelf, Site};
use crate::Result;
use crate::state::{Lock, ProcessStamp};

/// In the sandbox's folder. It is locked for as long as the sandbox is between two guests.
const LOCK: &str = "restart.lock";

/// The steps of a restart. The broker holds the sandbox's lock, and may be killed in any of them.
#[doc(hidden)]
#[async_trait]
pub trait Restart: Send + Sync {
    /// Does all that can be done while the sandbox still runs.
    async fn stage(&self, site: &Site, shelf: &Shelf) -> Result<Staged>;

    /// Ends every process, and starts a guest on the staged files. The old ones are kept: with
    /// `None`, it starts on those. A result with no handle has the keeper that it had before.
    async fn start(&self, site: &Site, staged: Option<&Staged>, tie: &Tie) -> Result<Provisioned>;

    /// Keeps the files of the guest that the site's handle stands for, and removes the others.
    async fn finish(&self, site: &Site) -> Result<()>;
}

/// What [`Restart::stage`] has made ready.
#[doc(hidden)]
pub struct Staged {
    /// The container or the machine that has the snapshot's files.
    pub(super) name: String,
    pub(super) image_user: Option<String>,
}

/// The process that a sandbox ends with. A detached one has none.
#[doc(hidden)]
pub struct Tie(pub(crate) Option<ProcessStamp>);

/// While this lives, the end of a sandbox's keeper is not the end of the sandbox.
pub(crate) struct Restarting {
    path: PathBuf,
    _lock: Lock,
}

impl Restarting {
    pub async fn begin(site: &Site) -> Result<Self> {
        let path = site.dir().join(LOCK);
        File::create(&path).context(|| format!("cannot write {path:?}"))?;
        Ok(Self { _lock: Lock::on_path(&path).await?, path })
    }

    /// Whether the keeper that `site` knows of has a successor, or is about to.
    pub fn has_overtaken(site: &Site) -> bool {
        // In this order, since the record is written before the lock is let go.
        Self::is_under_way(site)
            || (site.state.folder(site.id().clone()).read())
                .is_ok_and(|record| Some(record.handle) != site.handle())
    }

    fn is_under_way(site: &Site) -> bool {
        matches!(File::open(site.dir().join(LOCK)).and_then(Lock::try_shared), Ok(None))
    }

    /// Returns once no restart is under way.
    pub async fn wait(site: &Site) {
        while Self::is_under_way(site) {
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
    }
}

impl Drop for Restarting {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
