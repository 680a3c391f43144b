//! Folders in which things are made before they become a part of the store.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sandboxer_guest::error::Context;

use super::Store;
use super::store::{STAGING, key_of, make_folder};
use crate::Result;
use crate::state::{IMAGES, Lock};
use crate::task::{Abandoned, settle};

/// An empty, locked folder. One that is not locked is garbage.
#[derive(Clone)]
pub struct Staging {
    store: Store,
    path: PathBuf,
    _lock: Arc<Lock>,
}

impl Staging {
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What cannot be removed is left to the next one of its name, or to a prune.
    pub async fn remove(self) {
        if let Err(error) = self.store.remove(&self.path).await {
            tracing::warn!(%error, "cannot remove what an image left");
        }
    }
}

impl Store {
    /// Waits for any other work on `subject` to end.
    pub(super) async fn staging(&self, subject: &str) -> Result<Staging> {
        self.0.make(IMAGES)?;
        let path = self.folder(STAGING).join(key_of(subject));
        loop {
            let lock = Lock::wait_for(|| {
                make_folder(&path)?;
                Ok(try_lock(&path).context(|| format!("cannot lock {path:?}"))?)
            });
            let lock = lock.await?;
            if path.read_dir().is_ok_and(|mut entries| entries.next().is_none()) {
                return Ok(Staging { store: self.clone(), path, _lock: Arc::new(lock) });
            }
            // Whoever had it was killed.
            self.remove(&path).await?;
        }
    }

    /// A staging folder that is nobody else's. If it is not removed, the next sweep does that.
    pub async fn scratch(&self) -> Result<Staging> {
        self.staging(&crate::model::random()?.to_string()).await
    }

    /// Gives `work` a staging folder, which is removed afterwards, also if the future is dropped.
    pub(super) async fn with_staging<T: Send + 'static, F>(
        &self,
        subject: Option<String>,
        work: impl FnOnce(Self, PathBuf) -> F + Send + 'static,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let store = self.clone();
        let subject = subject.unwrap_or(crate::model::random()?.to_string());
        settle(Abandoned::default(), |cancel| async move {
            let staging = cancel.or(store.staging(&subject)).await?;
            let done = cancel.or(work(store, staging.path.clone())).await;
            staging.remove().await;
            done
        })
        .await
    }

    /// Removes the staging folders whose makers were killed.
    pub async fn sweep_staging(&self) -> Result<()> {
        for key in self.keys(STAGING)? {
            let path = self.folder(STAGING).join(key);
            if let Ok(Some(_lock)) = try_lock(&path) {
                self.remove(&path).await?;
            }
        }
        Ok(())
    }
}

/// `None` if another holds the folder, or has just removed it.
fn try_lock(path: &Path) -> io::Result<Option<Lock>> {
    match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        folder => Ok(Lock::try_on(folder?)?.filter(|lock| !lock.is_unlinked())),
    }
}
