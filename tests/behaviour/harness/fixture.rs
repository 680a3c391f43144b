//! A case's own state directory and scratch folder.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use sandboxer_core::{Broker, Create};
use tempfile::TempDir;
use tokio::process::Command;

use super::*;

pub struct Fixture {
    pub broker: Broker,
    pub target: Arc<Target>,
    root: TempDir,
}

impl Fixture {
    pub fn new(target: Arc<Target>) -> Result<Self> {
        let root = tempfile::Builder::new().prefix("sandboxer-test-").tempdir()?;
        // Long enough that no socket in it could be named by its path.
        let broker = Broker::builder().state_dir(root.path().join("state-".repeat(34))).build()?;
        store::seed(broker.state_dir())?;
        Ok(Self { broker, target, root })
    }

    pub fn can(&self, capability: Capability) -> bool {
        self.target.capabilities.contains(&capability)
    }

    /// A path in the scratch folder.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.root.path().join(name)
    }

    /// Makes a folder in the scratch folder by running `script` in it.
    pub async fn folder(&self, name: &str, script: &str) -> Result<PathBuf> {
        let path = self.path(name);
        fs::create_dir_all(&path)?;
        self.shell(script).current_dir(&path).succeed().await?;
        Ok(path)
    }

    pub fn create(&self) -> Create<'static> {
        let create = self.broker.create().backend(&self.target.backend).allow_unisolated(true);
        self.target.profile.iter().fold(create, |create, profile| create.profile(profile))
    }

    /// The `sandboxer` command. `run` and `create` get the backend under test.
    pub fn cli(&self, verb: &str, args: &[&str]) -> Command {
        let mut command = self.play(&[role::CLI, verb]);
        if matches!(verb, "run" | "create") {
            command.args(["--backend", &self.target.backend, "--allow-unisolated"]);
            command.args(
                self.target
                    .profile
                    .iter()
                    .flat_map(|profile| [OsStr::new("--profile"), profile.as_ref()]),
            );
        }
        command.args(args);
        command
    }

    /// This executable, in a [`role`].
    pub fn play(&self, role: &[&str]) -> Command {
        let mut command = self.command(std::env::current_exe().unwrap());
        command.args(role);
        command
    }

    /// A script on the host, in which `sandboxer` is the command.
    pub fn shell(&self, script: &str) -> Command {
        self.shell_under(&[], script)
    }

    /// The same, started by `wrapper`.
    pub fn shell_under(&self, wrapper: &[&str], script: &str) -> Command {
        let script =
            format!("set -eu; sandboxer() {{ \"$SELF\" {} \"$@\"; }}\n{script}", role::CLI);
        let argv = [wrapper, &["/bin/sh", "-c", &script]].concat();
        let mut command = self.command(argv[0]);
        command.args(&argv[1..]).env("SELF", std::env::current_exe().unwrap());
        command
    }

    /// The same, where it may mount.
    pub fn shell_with_own_mounts(&self, script: &str) -> Command {
        let flags = if rustix::process::geteuid().is_root() { "-m" } else { "-Urm" };
        self.shell_under(&["unshare", flags], script)
    }

    fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .env("SANDBOXER_STATE_DIR", self.broker.state_dir())
            .env("XDG_CONFIG_HOME", self.path("config"));
        command.envs([
            ("GIT_CONFIG_GLOBAL", "/dev/null"),
            ("GIT_COMMITTER_NAME", "t"),
            ("GIT_AUTHOR_NAME", "t"),
            ("EMAIL", "t@t"),
        ]);
        command.current_dir(&self.root).stdin(Stdio::null()).kill_on_drop(true);
        command
    }

    /// The names in the state directory's folder of sandboxes.
    pub fn leftovers(&self) -> Vec<String> {
        let entries = fs::read_dir(self.broker.state_dir().join("sandboxes")).into_iter().flatten();
        entries
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .filter(|name| name != "names")
            .collect()
    }

    /// The folders of the state directory that hold snapshots, and what sandboxes rest on.
    pub fn slots(&self) -> Vec<String> {
        let entries = fs::read_dir(self.broker.state_dir().join("snapshots")).into_iter().flatten();
        entries
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .filter(|name| name != "names")
            .collect()
    }

    /// Cases share an engine, and with it the labels of images.
    pub fn unique_label(&self) -> String {
        self.root.path().file_name().unwrap().to_string_lossy().into()
    }

    /// The profile under test.
    pub fn profile(&self) -> PathBuf {
        self.target.profile.clone().unwrap_or("agent-dev".into())
    }

    pub fn folder_of(&self, sandbox: &Sandbox) -> PathBuf {
        self.broker.state_dir().join("sandboxes").join(sandbox.id().as_str())
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        for id in self.leftovers() {
            let _ = runtime.block_on(self.broker.destroy(id));
        }
        for snapshot in runtime.block_on(self.broker.snapshots()).into_iter().flatten() {
            let _ = runtime.block_on(self.broker.delete_snapshot(snapshot));
        }
        let _ = std::process::Command::new("chmod")
            .arg("-R")
            .arg("u+rwx")
            .arg(self.root.path())
            .output();
    }
}

/// Running a program on the host.
pub trait Run {
    /// Its exit code, stdout and stderr.
    async fn finish(&mut self) -> Result<(i32, String, String)>;

    /// The stdout of a run that must succeed.
    async fn succeed(&mut self) -> Result<String> {
        let (code, stdout, stderr) = self.finish().await?;
        anyhow::ensure!(code == 0, "exit code {code}\n{stdout}\n{stderr}");
        Ok(stdout)
    }

    async fn json(&mut self) -> Result<Value> {
        Ok(serde_json::from_str(&self.succeed().await?)?)
    }
}

impl Run for Command {
    async fn finish(&mut self) -> Result<(i32, String, String)> {
        let output = self.output().await?;
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Ok((
            output.status.code().context("killed by a signal")?,
            text(&output.stdout),
            text(&output.stderr),
        ))
    }
}

/// A `sleep` that can be found from the host by its odd length, after its sandbox is out of reach.
pub struct Sleeper(String);

impl Sleeper {
    pub fn new() -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        Self(format!("600.{:07}{:04}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed)))
    }

    pub fn command(&self) -> String {
        format!("sleep {}", self.0)
    }

    pub fn is_running(&self) -> bool {
        let wanted = format!("sleep\0{}\0", self.0);
        if let Some(look_into_machines) = std::env::var_os("SANDBOXER_TEST_PROCESSES") {
            let lines = std::process::Command::new(look_into_machines).output().unwrap().stdout;
            return String::from_utf8_lossy(&lines).contains(&wanted);
        }
        let mut processes = fs::read_dir("/proc").unwrap().flatten();
        processes.any(|process| {
            fs::read(process.path().join("cmdline")).is_ok_and(|line| line == wanted.as_bytes())
        })
    }

    pub async fn starts(&self) -> Result<()> {
        eventually("the sleeper started", async || Ok(self.is_running())).await
    }

    pub async fn ends(&self) -> Result<()> {
        eventually("the sleeper ended", async || Ok(!self.is_running())).await
    }

    /// Leaves it running in the background of `sandbox`, in a session of its own.
    pub async fn start_in(sandbox: &Sandbox) -> Result<Self> {
        let sleeper = Self::new();
        sh(sandbox, &format!("setsid {} &", sleeper.command())).await?;
        sleeper.starts().await.map(|()| sleeper)
    }
}
