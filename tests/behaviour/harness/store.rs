//! The rig's images, for a case's own state directory. Unpacking them for each case would take minutes.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use sandboxer_core::Broker;

use super::{Result, rig};

/// The folder of images in which they have been imported once.
static SHARED: LazyLock<PathBuf> = LazyLock::new(|| {
    let import = async {
        let broker = Broker::builder().state_dir(rig("STORE")).build()?;
        let archives = ["IMAGE_ARCHIVE", "ONE_PROGRAM_ARCHIVE", "AWKWARD_ARCHIVE", "TASK_ARCHIVE"];
        if broker.images().await?.len() < archives.len() {
            for archive in archives {
                broker.import_image(rig(archive)).await?;
            }
        }
        anyhow::Ok(broker.state_dir().join("images"))
    };
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    std::thread::spawn(move || runtime().block_on(import)).join().unwrap().unwrap()
});

/// Gives a state directory the rig's images, if it has any. Their layers are links to the shared ones.
pub fn seed(state: &Path) -> Result<()> {
    if std::env::var_os("SANDBOXER_TEST_STORE").is_none() {
        return Ok(());
    }
    for folder in ["names", "records", "blobs", "layers"] {
        let to = state.join("images").join(folder);
        DirBuilder::new().recursive(true).mode(0o700).create(&to)?;
        for entry in SHARED.join(folder).read_dir()? {
            let entry = entry?;
            let to = to.join(entry.file_name());
            if folder == "records" {
                fs::create_dir(&to)?;
                for name in ["image.json", "config.json"] {
                    fs::copy(entry.path().join(name), to.join(name))?;
                }
            } else {
                symlink(entry.path(), to)?;
            }
        }
    }
    Ok(())
}
