//! `RUN`.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::json;

use super::context::Wanted;
use super::dockerfile::{Command, Step, with_heredocs};
use super::mounts::Mount;
use super::stage::{Current, Turn};
use super::{Builder, failed};
use crate::image::{Root, StepRecord, StepWork};
use crate::profile::{NetworkMode, Profile, Pull};
use crate::{Progress, Result, Sandbox};

const TIME_LIMIT: Duration = Duration::from_secs(24 * 3600);
/// Only the last lines of it are ever shown.
const KEPT_OUTPUT: u64 = 64 << 10;
/// Where a heredoc with a `#!` line is run from.
const SCRIPT: &str = "/dev/pipes/script";
/// What every sandbox has mounts at.
const STUBS: [&str; 6] =
    ["/dev", "/proc", "/sys", "/etc/hostname", "/etc/hosts", "/etc/resolv.conf"];
/// These need no `ARG`, in either case, and are no part of a step's key.
const PROXY_ARGS: [&str; 5] = ["http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy"];

/// A command, with all that it runs with.
struct Run {
    argv: Vec<String>,
    env: BTreeMap<String, String>,
    cwd: String,
    user: Option<String>,
    network: NetworkMode,
    mounts: Vec<Mount>,
}

impl Builder<'_> {
    pub(super) async fn run(
        &mut self,
        step: &Step,
        command: &Command,
        current: &Current,
    ) -> Result<StepRecord> {
        if current.draft.files.is_empty() {
            return Err(failed("the stage has no files yet, and so no program"));
        }
        let mut mounts = Vec::new();
        for (_, text) in step.flags.iter().filter(|(name, _)| name == "mount") {
            mounts.push(self.mount(text, current).await?);
        }
        let command = match (command, &step.line.heredocs[..]) {
            (Command::Shell(text), [only]) if text.replace(' ', "") == only.word => {
                match only.text() {
                    script if script.starts_with("#!") => {
                        let wanted = vec![Wanted::Text { name: only.name.clone(), text: script }];
                        mounts.push(Mount::of_script(
                            SCRIPT,
                            self.input(None, wanted, false, current).await?,
                        ));
                        Command::Shell(SCRIPT.into())
                    }
                    script => Command::Shell(script),
                }
            }
            (Command::Shell(text), heredocs) => Command::Shell(with_heredocs(text, heredocs)),
            (Command::Exec(_), _) => command.clone(),
        };
        let network = match step.flag("network") {
            None | Some("default") => self.request.build.network,
            Some("none") => NetworkMode::None,
            Some(other) => return Err(failed(format!("--network={other} is not supported"))),
        };
        let run = Run {
            argv: current.draft.argv(&command),
            env: current.scope().variables.into_iter().collect(),
            cwd: current.draft.absolute("."),
            user: current.draft.user().map(Into::into),
            network,
            mounts,
        };

        let mounts: Vec<_> = run.mounts.iter().map(Mount::summary).collect();
        let key = self.key(
            current,
            json!(["run", run.argv, run.env, run.cwd, run.user, run.network, mounts]),
        );
        let mut work = match self.turn(step, &key, current).await? {
            Turn::Cached(made) => return Ok(made),
            Turn::Work(work) => work,
        };
        let made = self.execute(&run, &key, &mut work).await;
        work.remove().await;
        made
    }

    async fn execute(&self, run: &Run, key: &str, work: &mut StepWork) -> Result<StepRecord> {
        let (volumes, _caches) = self.volumes(&run.mounts, work).await?;
        let sandbox = StepSandbox(Some((self.create)(self.profile_for(run, work), volumes).await?));
        let made = async {
            let sandbox = sandbox.0.as_ref().ok_or_else(|| failed("the sandbox is gone"))?;
            let is_proxy = |name: &str| PROXY_ARGS.contains(&&*name.to_ascii_lowercase());
            let proxies = self.request.build.args.iter().filter(|(name, _)| is_proxy(name));
            let listener = &self.intake.listener;
            let mut exec = sandbox.exec(&run.argv).cwd(&run.cwd);
            for (name, value) in proxies.chain(&run.env) {
                exec = exec.env(name, value);
            }
            let exec = exec.merge_stderr(true).max_output(KEPT_OUTPUT).timeout(TIME_LIMIT);
            let exec = exec.on_stdout(|bytes| {
                listener.tell(Progress::BuildOutput { bytes });
                Ok(())
            });
            let result = exec.await?;
            if !result.ok() {
                return Err(failed(format!("it {}", result.failure())));
            }

            let manager = sandbox.manager();
            let folder = manager.folder(sandbox.id())?;
            let record = folder.read()?;
            manager.backend_for(&record)?.stop(&manager.context(&record)).await?;
            let root = Root::all(self.store, folder.path())
                .pop()
                .ok_or_else(|| failed("its files are gone"))?;
            // A mount within another has no mount point in the layer, and the longest paths go first.
            let mut stubs: Vec<_> = run.mounts.iter().map(|mount| mount.target.clone()).collect();
            stubs.sort_by_key(|path| std::cmp::Reverse(path.len()));
            stubs.extend(STUBS.map(String::from));
            work.finish_from(key, &root, stubs).await
        };
        let made = made.await;
        sandbox.erase().await;
        made
    }

    fn profile_for(&self, run: &Run, work: &StepWork) -> Profile {
        let own = &self.request.profile;
        let mut profile = Profile::default();
        profile.backend = "namespace".into();
        profile.image = Some(work.image().to_string());
        profile.pull = Pull::Never;
        profile.ids = own.ids;
        profile.limits = own.limits.clone();
        profile.user = run.user.clone();
        (profile.ttl, profile.max_ttl) = (TIME_LIMIT, TIME_LIMIT);
        profile.exec.deny_env.clear();
        profile.network = own.network.clone();
        (profile.network.mode, profile.network.setup_mode) = (run.network, None);
        profile.network.host_ports.retain(|_| run.network != NetworkMode::None);
        profile
    }
}

/// The sandbox of a step. It leaves no record, also if the build is cancelled.
struct StepSandbox(Option<Sandbox>);

impl StepSandbox {
    async fn erase(mut self) {
        if let Some(sandbox) = self.0.take() {
            erase(sandbox).await;
        }
    }
}

impl Drop for StepSandbox {
    fn drop(&mut self) {
        if let (Some(sandbox), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current())
        {
            runtime.spawn(erase(sandbox));
        }
    }
}

async fn erase(sandbox: Sandbox) {
    let erased = async {
        let manager = sandbox.manager();
        let folder = manager.folder(sandbox.id())?;
        let lock = folder.lock().await?;
        manager.erase(&folder, &lock, Some(&folder.read()?)).await
    };
    if let Err(error) = erased.await {
        tracing::warn!(sandbox = %sandbox.id(), %error, "cannot remove the sandbox of a step; `gc` will");
    }
}
