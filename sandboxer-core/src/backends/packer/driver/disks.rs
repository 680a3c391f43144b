//! A throwaway machine's disks. Each lies over one of the image's, which is never written.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::qemu::{Machine, disk_name};
use crate::Result;
use crate::backend::kit::remote::SHORT;
use crate::backends::packer::NAME;
use crate::model::unsupported;

impl Machine<'_> {
    /// Gives the path of the image's first disk.
    pub async fn make_disks(&mut self) -> Result<PathBuf> {
        let profile = self.context.profile();
        let disks = match &self.settings.template {
            Some(template) => self.build(template).await?,
            None => vec![self.locate(profile.image.as_deref().unwrap_or_default())?],
        };
        for (number, image) in disks.iter().enumerate() {
            self.make_disk(number, image, profile.limits.disk.filter(|_| number == 0)).await?;
        }
        self.remote.facts.more_disks = disks.len() - 1;
        Ok(disks[0].clone())
    }

    async fn make_disk(&self, number: usize, image: &Path, size: Option<u64>) -> Result<()> {
        let info = ["qemu-img", "info", "--output=json", "--force-share"].map(Path::new);
        let info = self.runner.run(info.into_iter().chain([image])).await;
        let info = info.map_err(|error| error.because("cannot use the image"))?;
        let info: Value = serde_json::from_str(&info).unwrap_or_default();
        let format = info["format"].as_str().unwrap_or("raw");
        let least = info["virtual-size"].as_u64().unwrap_or(0);
        let size = size.map_or(least, |bytes| bytes / 512 * 512);
        if size < least {
            return Err(unsupported(NAME, "give a disk that is smaller than the image")
                .with_hint(format!("set limits.disk to at least {least}")));
        }
        let create =
            ["qemu-img", "create", "-q", "-f", "qcow2", "-F", format, "-b"].map(Into::into);
        let create =
            [&create[..], &[image.into(), disk_name(number).into(), size.to_string().into()]]
                .concat();
        self.runner.run_in(&self.remote.dir, create, None, SHORT).await.map(drop)
    }

    fn locate(&self, image: &str) -> Result<PathBuf> {
        match image.strip_prefix("~/") {
            Some(rest) if self.context.profile().has_ssh_host() => {
                Ok(self.runner.home().join(rest))
            }
            _ => self.context.profile().host_path("image", image.as_ref()),
        }
    }
}
