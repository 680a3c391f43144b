//! What is done with a project that has ended: reading its files, and removing it.

use std::ffi::OsString;
use std::path::PathBuf;

use sandboxer_guest::plan::{CONTAINER_GUEST, WORKDIR};

use super::document;
use super::project::{Facts, PROJECT_LABEL, Project, words};
use crate::Result;
use crate::backend::kit::remote::SHORT;
use crate::connection::Transport;

impl Project<'_> {
    fn workdir(&self) -> &str {
        self.context.plan().workdir.to_str().unwrap_or(WORKDIR)
    }
    /// The guest as a container of its own, with the workspace. `source` is more options, and an image.
    fn alone(&self, name: &str, source: &[String], role: &[&str]) -> Vec<OsString> {
        let mount = |source: PathBuf, target| format!("--volume={}:{target}", source.display());
        let options = [
            format!("--name={name}"),
            format!("--label={PROJECT_LABEL}={}", self.context.id()),
            format!("--entrypoint={CONTAINER_GUEST}"),
            mount(self.remote.workspace(), self.workdir().to_owned()),
            mount(self.runner.guest(), format!("{CONTAINER_GUEST}:ro")),
        ];
        let plain = "run --rm --interactive --user=0:0 --network=none --no-healthcheck --log-driver=none --cap-drop=ALL --security-opt=no-new-privileges";
        let options = options
            .into_iter()
            .chain(self.context.plan().capabilities.iter().map(|name| format!("--cap-add={name}")))
            .map(Into::into);
        plain
            .split(' ')
            .map(Into::into)
            .chain(options)
            .chain(source.iter().map(Into::into))
            .chain(words(role))
            .collect()
    }

    /// Starts a guest in a new container. The service's own is not started again, since the workload may
    /// have replaced the sources of its mounts with links.
    pub async fn read_files(&self) -> Result<Transport> {
        let name = format!("{}-{:08x}", self.context.id(), crate::model::random()? as u32);
        let files = self.files_of_service().await?;
        let plan =
            self.attached(self.alone(&name, &files, &["serve", "--stdio", "--confine"]), &name);
        self.remote.start_for_reading(self.context, &self.runner, &plan).await
    }

    /// The image that holds the service's files as they were at its end, once they have been read.
    pub fn ended_image(&self) -> String {
        format!("localhost/sandboxer-ended/{}", self.context.id())
    }

    /// The options and the image that give a container the files of the service's, but for its binds.
    async fn files_of_service(&self) -> Result<Vec<String>> {
        let Facts { container, image, .. } = &self.remote.facts;
        let containers = self.containers().await?;
        // If someone has removed it, the workspace is all that is left.
        let Some(own) = self.own(&containers) else { return Ok(vec![image.clone()]) };
        let mut words = Vec::new();
        for mount in own["Mounts"].as_array().into_iter().flatten() {
            if mount["Type"] == "volume"
                && let (Some(name), Some(path)) =
                    (mount["Name"].as_str(), mount["Destination"].as_str())
            {
                words.push(format!("--volume={name}:{path}"));
            }
        }
        // Podman cannot add to an image whose history leaves out a layer, but can flatten it.
        let commit = r#"
            "$1" image inspect "$3" >/dev/null 2>&1 || "$1" commit "$2" "$3" ||
            { [ "$1" = podman ] && podman commit --squash "$2" "$3"; }"#;
        let ended = self.ended_image();
        let argv = ["sh", "-c", commit, "sh", self.flavour().engine(), container, &ended];
        let committed = self.runner.run_with(argv, None, 20 * SHORT).await;
        match committed {
            // The workspace must still be within reach when the engine's disk is full.
            Err(error) if error.message().contains("no space left") => {
                tracing::warn!(%error, "only the workspace and the volumes can be read");
                words.push(image.clone());
            }
            committed => words.push(committed.map(|_| ended)?),
        }
        Ok(words)
    }

    pub async fn remove_images(&self, name: &str) -> Result<()> {
        let untag = r#"found=$("$1" images --format '{{.Repository}}:{{.Tag}}' "$2") && { [ -z "$found" ] || "$1" rmi $found; }"#;
        let filter = format!("--filter=reference={name}");
        self.runner.script(untag, [self.flavour().engine(), &filter]).await.map(drop)
    }

    /// Removes the project by its label, since the workload may have changed the compose file.
    pub async fn tear_down(&self) -> Result<()> {
        let engine = self.flavour().engine();
        let ours = self.ours();
        // What an engine was in the middle of making or removing may take another try.
        let remove = r#"
            engine=$1 filter=$2 list=$3 remove=$4
            for pause in 0 0.2 0.5 1 2 4; do
                sleep $pause; found=$("$engine" $list --quiet "$filter") || exit
                [ -z "$found" ] || "$engine" $remove $found && exit
            done; exit 1"#;
        let remove_all = async |filter: &str, list: &str, how: &str| {
            self.runner.script(remove, [engine, filter, list, how]).await
        };
        remove_all(&ours, "ps --all", "rm --force --volumes").await?;
        let is_wiped = self
            .runner
            .run([self.runner.guest(), "wipe".into(), self.remote.workspace()])
            .await
            .is_ok();
        if !is_wiped && !self.remote.facts.image.is_empty() {
            // The files are those of the container's accounts.
            let name = format!("{}-wipe", self.context.id());
            let image = std::slice::from_ref(&self.remote.facts.image);
            let wipe = self.alone(&name, image, &["wipe", self.workdir(), "--and-free"]);
            self.runner.run_with([words(&[engine]), wipe].concat(), None, 4 * SHORT).await?;
        }
        let remove_images = async {
            // The first lies over one of the others.
            self.remove_images(&self.ended_image()).await?;
            self.remove_images(&document::built_images(self.context)).await
        };
        tokio::try_join!(
            remove_all(&ours, "network ls", "network rm"),
            remove_all(&ours, "volume ls", "volume rm"),
            remove_images,
        )?;
        self.remote.remove(self.context, &self.runner).await
    }
}
