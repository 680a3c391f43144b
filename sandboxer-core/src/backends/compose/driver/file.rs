//! From the repo's compose file to the one that is brought up.

use std::path::{Component, Path, PathBuf};

use serde_json::Value;

use super::project::{Project, Written, words};
use super::{document, profiles};
use crate::backend::kit::remote::SHORT;
use crate::backends::compose::NAME;
use crate::backends::compose::plan::Settings;
use crate::compose::vetting::{Runner, Vetting};
use crate::compose::{FILES, MAX_FILE, overrides_of};
use crate::{Error, ErrorCode, Result};

impl Project<'_> {
    /// Writes the file that is to be brought up.
    pub async fn write(&mut self, settings: &Settings, workdir: &Path) -> Result<Written> {
        let context = self.context;
        let workspace = self.remote.workspace();
        let files = self.find_files(settings).await?;
        let base = files.first().and_then(|(path, _)| path.parent()).unwrap_or(&workspace);
        let runner = Runner::Engine {
            allows_privilege: settings.allow_privileged,
            allows_host_paths: settings.allow_host_paths,
        };
        let mut vetting = Vetting::new(runner, &workspace, base);
        let (mut document, service) = match &files[..] {
            [] => (document::of_one_service(), document::OWN_SERVICE.to_owned()),
            files => {
                let mut written = files
                    .iter()
                    .map(|(_, text)| document::parse(text))
                    .collect::<Result<Vec<_>>>()?;
                written.iter().try_for_each(|file| vetting.written(&mut file.clone()))?;
                let left_out = profiles::activate(&mut written, settings);
                let text = &files.iter().flat_map(|(_, text)| text).copied().collect::<Vec<_>>();
                self.no_links(&mut vetting).await?;
                let advice = self.advice_on_dotenv(base, text).await?;
                let mut document = match (self.resolve(base, &written).await, &advice) {
                    (Err(error), Some(advice)) => return Err(error.with_hint(advice)),
                    (resolved, _) => resolved?,
                };
                vetting.warnings.extend(advice);
                vetting.warnings.extend(profiles::leave_out(&mut document, &left_out));
                vetting.resolved(&mut document)?;
                self.no_links(&mut vetting).await?;
                let service = document::choose(&document, settings.service.as_deref())?;
                vetting.no_bind_can_be_swapped(
                    &service,
                    context.network() != context.profile().network.mode,
                )?;
                (document, service)
            }
        };
        let user = document::install_guest(
            &mut document,
            &service,
            context,
            (&workspace, workdir),
            &self.guest(),
        );
        self.remote.facts.user = user.unwrap_or_default();
        if self.takes_limits().await? {
            let exempt = context.profile().limits.pids.map(|_| service.as_str());
            document::cap_processes(&mut document, exempt, self.flavour());
        }
        document::close_networks(&mut document, &service, context, self.flavour());
        let has_offline_builds = self.confine_builds(&mut document, settings).await?;
        if self.flavour().is_docker() {
            self.close_dns_after_setup(&mut document["services"][&service]).await?;
        } else {
            self.name_services_without_dns(&mut document).await?;
            document["x-podman"] = serde_json::json!({ "in_pod": false });
        }
        document::label_binds(&mut document);
        self.runner.write(&self.file(), document.to_string().into(), 0o600).await?;
        Ok(Written { service, has_offline_builds, warnings: vetting.warnings })
    }

    /// Whether a container with a limit will start. Docker drops one that it has no cgroup for, but
    /// rootless Podman can fail unless systemd makes the cgroup.
    async fn takes_limits(&self) -> Result<bool> {
        if self.flavour().is_docker() {
            return Ok(true);
        }
        let format = "--format={{.Host.Security.Rootless}} {{.Host.CgroupManager}}";
        let said = self.engine(&["info", format]).await?;
        Ok(said.split_whitespace().any(|word| word == "false" || word == "systemd"))
    }

    /// The path and the text of the compose file, and of the override beside one that the profile has not named.
    async fn find_files(&self, settings: &Settings) -> Result<Vec<(PathBuf, Vec<u8>)>> {
        if let Some(name) = &settings.file {
            let missing = || {
                self.context
                    .profile()
                    .mistake(&format!("{NAME}.file"), format!("the repo has no {name:?}"))
            };
            return Ok(vec![self.read_first([name.clone()]).await?.ok_or_else(missing)?]);
        }
        let Some(main) = self.read_first(FILES.map(Into::into)).await? else {
            return Ok(Vec::new());
        };
        let changes =
            self.read_first(overrides_of(main.0.file_name().unwrap_or_default().as_ref())).await?;
        Ok([main].into_iter().chain(changes).collect())
    }

    /// The first of these files that the repo has.
    async fn read_first<const N: usize>(
        &self,
        names: [PathBuf; N],
    ) -> Result<Option<(PathBuf, Vec<u8>)>> {
        for name in names {
            let mut path = self.remote.workspace();
            for part in name.components().filter(|part| *part != Component::CurDir) {
                path.push(part);
                if !matches!(part, Component::Normal(_)) || self.runner.is_link(&path).await? {
                    return Err(Error::invalid(format!(
                        "the compose file {name:?} must be in the repo, and not behind a link"
                    )));
                }
            }
            if let Some(text) = self.runner.read(&path, MAX_FILE).await? {
                return Ok(Some((path, text)));
            }
        }
        Ok(None)
    }

    /// What to say if the compose file may need the `.env` beside it, and the copy lacks that.
    /// Compose takes a variable that is not set for an empty one.
    async fn advice_on_dotenv(&self, folder: &Path, text: &[u8]) -> Result<Option<String>> {
        let copy = folder.join(".env");
        let relative = copy.strip_prefix(self.remote.workspace()).unwrap_or(&copy);
        let may_need_it = text.contains(&b'$') || memchr::memmem::find(text, b".env").is_some();
        let is_left_out = may_need_it
            && self.context.source().is_some_and(|repo| repo.join(relative).is_file())
            && self
                .runner
                .script(r#"[ -e "$1" ] || echo missing"#, [&copy])
                .await?
                .contains("missing");
        Ok(is_left_out.then(|| {
            format!(
                "{relative:?} was not copied, so the compose file has none of its variables; \
                 add it to workspace.include if the sandbox may read it"
            )
        }))
    }

    async fn no_links(&self, vetting: &mut Vetting<'_>) -> Result<()> {
        let paths = std::mem::take(&mut vetting.paths);
        let steps: std::collections::BTreeSet<_> =
            paths.iter().flat_map(|path| path.ancestors()).collect();
        for step in steps {
            if let Ok(below) = step.strip_prefix(vetting.workspace)
                && self.runner.is_link(step).await?
            {
                vetting.host_path(format!("{below:?}, which is a link"))?;
            }
        }
        Ok(())
    }

    /// Has Compose resolve the file, with the variables of the repo's `.env` and few of the login's.
    /// It gets what we have read, since its own parser might find more in the file.
    async fn resolve(&self, folder: &Path, written: &[Value]) -> Result<Value> {
        let mut config = self.compose("-".as_ref(), &[]);
        if let [main, changes] = written {
            let [first, second] =
                ["main.json", "override.json"].map(|name| self.remote.dir.join(name));
            self.runner.write(&second, changes.to_string().into(), 0o600).await?;
            // These two take paths from the folder of the first real file, and the older takes stdin only alone.
            if self.flavour().is_docker() {
                self.runner.write(&first, main.to_string().into(), 0o600).await?;
                config =
                    [self.compose(&first, &["--project-directory"]), vec![folder.into()]].concat();
            }
            config.extend(["-f".into(), second.into()]);
        }
        let script = r#"exec env -i PATH="$PATH" HOME="$HOME" ${DOCKER_CONFIG:+"DOCKER_CONFIG=$DOCKER_CONFIG"} "$@""#;
        let argv = [words(&["sh", "-c", script, "sh"]), config, words(&["config"])];
        let stdin = Some(written[0].to_string().into());
        let resolved = self.runner.run_in(folder, argv.concat(), stdin, SHORT).await;
        let resolved = resolved.map_err(|error| {
            error.reword(ErrorCode::InvalidRequest, |said| {
                format!("Compose cannot use the compose file: {said}")
            })
        });
        let mut document = document::parse(resolved?.as_bytes())?;
        // The others print a file that is fit to be read again.
        if !self.flavour().is_docker() {
            document::escape(&mut document);
        }
        Ok(document)
    }
}
