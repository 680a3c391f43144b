//! Running Compose so that nothing of the SSH login's gets into a service or a build.

use std::ffi::OsString;
use std::path::PathBuf;

use serde_json::Value;

use super::builds;
use super::project::{PROJECT_LABEL, Project, words};
use crate::backend::kit::container::{CONFIG_FILE, OWN_VARIABLES, without_proxies};
use crate::backend::kit::remote::quote;
use crate::{Error, ErrorCode, Result};

/// Leaves only what an engine needs: an `env_file` can quote any variable of the login's.
const WITH_FEW_VARIABLES: &str = r#"
    for name in $(env | sed -n 's/^\([A-Za-z_][A-Za-z0-9_]*\)=.*/\1/p'); do
        case $name in
            PATH|HOME|USER|LANG|TMPDIR|XDG_*|DBUS_*|DOCKER_*|CONTAINER*|REGISTRY_AUTH_FILE|*_proxy|*_PROXY) ;;
            *) unset "$name" ;;
        esac
    done
    exec "$@""#;

impl Project<'_> {
    /// The start of a command line that makes or starts services.
    pub async fn compose_for_services(&self) -> Result<Vec<OsString>> {
        let mut argv = words(&["sh", "-c", WITH_FEW_VARIABLES, "sh"]);
        if !self.flavour().is_docker() {
            argv.extend(self.compose(&self.file(), &[]));
            argv.extend(self.podman_options().await?);
            return Ok(argv);
        }
        if let Some(folder) = self.docker_config_without_proxies().await? {
            let mut assignment = OsString::from("DOCKER_CONFIG=");
            assignment.push(folder);
            argv.extend(["env".into(), assignment]);
        }
        argv.extend(self.compose(&self.file(), &[]));
        Ok(argv)
    }

    /// A folder in place of the login's, if that has proxies. Pulls still need the logins in it.
    async fn docker_config_without_proxies(&self) -> Result<Option<PathBuf>> {
        let read = r#"cat "${DOCKER_CONFIG:-$HOME/.docker}/$1" 2>/dev/null || true"#;
        let config = self.runner.script(read, [CONFIG_FILE]).await?;
        let Some(config) = without_proxies(config.as_bytes()) else { return Ok(None) };
        let folder = self.remote.dir.join("docker-config");
        let mirror = r#"
            theirs=$(cd "${DOCKER_CONFIG:-$HOME/.docker}" && pwd) && mkdir "$1" &&
            ln -s "$theirs"/* "$1" && rm "$1/$2""#;
        self.runner.script(mirror, [folder.as_os_str(), CONFIG_FILE.as_ref()]).await?;
        let config = Value::from(config).to_string();
        self.runner.write(&folder.join(CONFIG_FILE), config.into(), 0o600).await?;
        Ok(Some(folder))
    }

    async fn podman_options(&self) -> Result<[OsString; 2]> {
        let mut run = vec!["--http-proxy=false".to_owned(), "--env-host=false".to_owned()];
        let added = self.added_by_podman(&run).await?;
        run.extend(added.iter().map(|name| format!("--unsetenv={name}")));
        let mut build = vec!["--http-proxy=false"];
        if builds::are_offline(self.context) {
            // This Compose drops a build's `network`.
            build.push("--network=none");
        }
        Ok([
            format!("--podman-run-args={}", quote(run)).into(),
            format!("--podman-build-args={}", quote(build)).into(),
        ])
    }

    /// The variables that `containers.conf` gives every container. Podman has no command that shows
    /// its configuration, so an empty container is made, and never started.
    async fn added_by_podman(&self, flags: &[String]) -> Result<Vec<String>> {
        let probe = r#"
            root=$1; shift
            mkdir "$root" && id=$(podman create "$@" --rootfs "$root" none) || exit
            podman container inspect "$id" && podman rm "$id" >/dev/null"#;
        let mut args = vec![self.remote.dir.join("empty").into_os_string()];
        args.push(format!("--label={PROJECT_LABEL}={}", self.context.id()).into());
        args.extend(flags.iter().map(Into::into));
        let said = self.runner.script(probe, args).await;
        let said = said.map_err(|error| error.because("`podman create` failed on the SSH host"))?;
        let Ok([container]) = serde_json::from_str::<[Value; 1]>(&said) else {
            let message = "cannot read what the engine says of a container";
            return Err(Error::new(ErrorCode::BackendFailed, message));
        };
        if let Some(source) = container["Mounts"][0].get("Source") {
            let message = format!(
                "Podman's configuration would mount the SSH host's {source} in the sandbox"
            );
            return Err(Error::new(ErrorCode::Unsupported, message)
                .with_hint("take it out of `volumes` or `mounts` in containers.conf there"));
        }
        let entries = container["Config"]["Env"].as_array().into_iter().flatten();
        let names = entries.filter_map(|entry| entry.as_str()?.split('=').next());
        Ok(names.filter(|name| !OWN_VARIABLES.contains(name)).map(Into::into).collect())
    }
}
