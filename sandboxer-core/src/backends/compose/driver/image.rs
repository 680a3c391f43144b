//! What the image of the sandbox's service has to say: where the workspace is, and what is in it.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;

use super::project::Project;
use crate::backend::ImageCommand;
use crate::backend::kit::container::DEFAULT_IMAGE;
use crate::backend::kit::image::{not_pulled, workdir};
use crate::backend::kit::remote::SHORT;
use crate::profile::Pull;
use crate::{Progress, Result};

/// Copies into the workspace what the image has at a path, and the repo does not.
const SEED: &str = r#"
    engine=$1 label=$2 image=$3 path=$4 workspace=$5 seed=$5.seed
    container=$("$engine" create "$label" --entrypoint=/none "$image" none) || exit
    mkdir "$seed" && "$engine" cp "$container:$path/." "$seed" 2>"$seed.log"
    copied=$?
    "$engine" rm --volumes "$container" >/dev/null
    if [ $copied = 0 ]; then
      chmod -R u+rwX "$seed" && (cd "$seed" && tar -cf - .) | tar -xf - --skip-old-files -C "$workspace"
    else
      grep -qiE 'no such|not (be )?f(ou|i)nd' "$seed.log" || { cat "$seed.log" >&2; false; }
    fi
    status=$?
    rm -rf "$seed" "$seed.log"
    exit $status"#;

impl Project<'_> {
    /// Pulls the image as the profile says, and gives the workspace's folder.
    pub async fn choose_workdir(&self) -> Result<PathBuf> {
        let context = self.context;
        let profile = context.profile();
        // A repo's compose file may name another image, which Compose then pulls.
        let Some(image) =
            profile.image.as_deref().or(context.source().is_none().then_some(DEFAULT_IMAGE))
        else {
            return workdir(context, None);
        };
        let engine = self.flavour().engine();
        let mut config = self.image_config(image).await;
        if config.is_err() && profile.pull == Pull::Never {
            return Err(not_pulled(engine, image));
        }
        if config.is_err() || profile.pull == Pull::Always {
            context.listener.tell(Progress::Pulling { image, status: "", bytes: 0, total: 0 });
            let pulled = self.runner.run_with([engine, "pull", image], None, 60 * SHORT).await;
            pulled.map_err(|error| error.because("the services could not be pulled"))?;
            config = self.image_config(image).await;
        }
        workdir(context, config?["WorkingDir"].as_str())
    }

    async fn image_config(&self, image: &str) -> Result<Value> {
        let said = self.engine(&["image", "inspect", "--format={{json .Config}}", image]).await?;
        Ok(serde_json::from_str(&said).unwrap_or_default())
    }

    /// Of the image that the service was made from.
    pub async fn image_command(&self) -> Result<Option<ImageCommand>> {
        let config = self.image_config(&self.remote.facts.image).await?;
        let [entrypoint, cmd] =
            ["Entrypoint", "Cmd"].map(|key| Vec::deserialize(&config[key]).unwrap_or_default());
        Ok(ImageCommand::new(&entrypoint, &cmd, config["WorkingDir"].as_str()))
    }

    /// The workspace is mounted over `workdir`, and so has to be given the files that the image has there.
    pub async fn seed_workspace(&self, workdir: &Path) -> Result<()> {
        let label = format!("--label={}={}", super::project::PROJECT_LABEL, self.context.id());
        let words =
            ["sh", "-c", SEED, "sh", self.flavour().engine(), &label, &self.remote.facts.image];
        let workspace = self.remote.workspace();
        let argv = words.map(Path::new).into_iter().chain([workdir, &workspace]);
        let seeded = self.runner.run_with(argv, None, 20 * SHORT).await;
        seeded
            .map(drop)
            .map_err(|error| error.because("cannot copy the image's files to the workspace"))
    }
}
