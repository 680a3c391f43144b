//! Backends written outside the library, with nothing but its public API.

use std::path::Path;
use std::process::Stdio;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use sandboxer_core::backend::{
    Backend, Capability, Created, Plan, Purpose, SandboxContext, Saved, SnapshotStorage, Snapshots,
    Started, Transport, async_trait,
};
use sandboxer_core::profile::Profile;
use sandboxer_core::{Broker, ErrorCode, Identity, Reachability, Result, Sandbox};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};

/// Runs a real guest behind a relay that behaves like a remote link: it prints a banner first, and
/// drops after `allowance` bytes from the host.
#[derive(Clone)]
struct Relayed {
    guest: Arc<Mutex<Option<Child>>>,
    command: Arc<Mutex<Option<Command>>>,
    allowance: Arc<AtomicU64>,
}

impl Relayed {
    fn start_guest(&self) -> std::io::Result<()> {
        *self.guest.lock().unwrap() = Some(self.command.lock().unwrap().as_mut().unwrap().spawn()?);
        Ok(())
    }

    fn signal_guest(&self, signal: rustix::process::Signal) {
        let pid = self.guest.lock().unwrap().as_ref().unwrap().id().unwrap();
        rustix::process::kill_process(rustix::process::Pid::from_raw(pid as i32).unwrap(), signal)
            .unwrap();
    }

    async fn stop_guest(&self) {
        if self.guest.lock().unwrap().is_some() {
            self.signal_guest(rustix::process::Signal::TERM);
            let guest = self.guest.lock().unwrap().take();
            guest.unwrap().wait().await.unwrap();
        }
    }
}

#[async_trait]
impl Backend for Relayed {
    fn name(&self) -> &str {
        "relayed"
    }

    fn capabilities(&self) -> &[Capability] {
        &[Capability::OwnerExec]
    }

    async fn plan(&self, _: &Profile) -> Result<Plan> {
        Ok(Plan::default())
    }

    async fn create(&self, context: &SandboxContext) -> Result<Created> {
        let workspace = context.dir().join("work");
        std::fs::create_dir(&workspace)?;
        if let Some(snapshot) = context.snapshot() {
            std::fs::copy(snapshot.path().join("file"), workspace.join("file"))?;
        }
        let mut created = Created::default();
        created.workdir = Some(workspace);
        Ok(created)
    }

    async fn start(&self, context: &SandboxContext, _: Purpose) -> Result<Started> {
        self.stop(context).await?;
        let mut command = Command::new(context.state_dir().guest_program()?);
        command.args(["serve", "--listen", "socket"]).current_dir(context.dir()).env_clear();
        command.stdin(Stdio::null()).kill_on_drop(true);
        *self.command.lock().unwrap() = Some(command);
        // Another test's child may briefly hold the new executable open.
        while self
            .start_guest()
            .is_err_and(|error| error.kind() == std::io::ErrorKind::ExecutableFileBusy)
        {}
        Ok(Started::default())
    }

    async fn stop(&self, _: &SandboxContext) -> Result<()> {
        self.stop_guest().await;
        Ok(())
    }

    fn reachability(&self, _: &SandboxContext) -> Reachability {
        Reachability::default()
    }

    async fn remove(&self, context: &SandboxContext) -> Result<()> {
        self.stop_guest().await;
        let _ = std::fs::remove_dir_all(context.dir().join("work"));
        Ok(())
    }

    fn snapshots(&self) -> Option<&dyn Snapshots> {
        Some(self)
    }

    async fn connect(&self, context: &SandboxContext) -> Result<Transport> {
        let (mut from_guest, mut to_guest) =
            connect_when_listening(&context.dir().join("socket")).await.into_split();
        let (near, far) = UnixStream::pair()?;
        let (from_host, mut to_host) = far.into_split();
        let mut from_host = from_host.take(self.allowance.swap(u64::MAX, Ordering::Relaxed));
        to_host.write_all(b"Last login: never\r\n").await?;
        tokio::spawn(async move {
            tokio::select! {
                _ = tokio::io::copy(&mut from_host, &mut to_guest) => {}
                _ = tokio::io::copy(&mut from_guest, &mut to_host) => {}
            }
        });
        Ok(near.into())
    }
}

#[async_trait]
impl Snapshots for Relayed {
    async fn save(&self, context: &SandboxContext, storage: &SnapshotStorage) -> Result<Saved> {
        std::fs::copy(context.dir().join("work/file"), storage.path().join("file"))?;
        Ok(Saved::default())
    }

    async fn discard(&self, _: &SnapshotStorage) -> Result<()> {
        Ok(())
    }
}

async fn connect_when_listening(path: &Path) -> UnixStream {
    for _ in 0..2000 {
        match UnixStream::connect(path).await {
            Ok(socket) => return socket,
            Err(_) => tokio::time::sleep(Duration::from_millis(5)).await,
        }
    }
    panic!("no guest listens at {path:?}");
}

/// Provisions something that only a harness's own SSH channel can reach.
struct SshOnly;

#[async_trait]
impl Backend for SshOnly {
    fn name(&self) -> &str {
        "ssh-only"
    }

    fn capabilities(&self) -> &[Capability] {
        &[Capability::Isolation, Capability::NoNetwork]
    }

    async fn plan(&self, _: &Profile) -> Result<Plan> {
        Ok(Plan::default())
    }

    async fn create(&self, context: &SandboxContext) -> Result<Created> {
        let mut created = Created::default();
        created.handle =
            context.profile().settings::<serde_json::Value>(self.name())?["host"].take();
        Ok(created)
    }

    async fn start(&self, _: &SandboxContext, _: Purpose) -> Result<Started> {
        Ok(Started::default())
    }

    async fn stop(&self, _: &SandboxContext) -> Result<()> {
        Ok(())
    }

    fn reachability(&self, context: &SandboxContext) -> Reachability {
        let mut reachability = Reachability::default();
        reachability.ssh = context.handle();
        reachability
    }

    async fn remove(&self, _: &SandboxContext) -> Result<()> {
        Ok(())
    }
}

async fn relayed() -> (TempDir, Broker, Relayed, Sandbox) {
    let root = tempfile::tempdir().unwrap();
    std::fs::create_dir(root.path().join("repo")).unwrap();
    std::fs::write(root.path().join("repo/file"), "old").unwrap();
    let backend = Relayed {
        guest: Arc::default(),
        command: Arc::default(),
        allowance: Arc::new(u64::MAX.into()),
    };
    let broker = Broker::builder()
        .state_dir(root.path().join("state"))
        .backend(backend.clone())
        .build()
        .unwrap();
    let create = broker.create().backend("ext.relayed").allow_unisolated(true);
    let sandbox = create.repo(root.path().join("repo")).await.unwrap();
    (root, broker, backend, sandbox)
}

#[tokio::test]
async fn a_byte_stream_is_all_that_exec_and_the_workspace_need() {
    let (_root, _broker, _backend, sandbox) = relayed().await;
    assert_eq!(sandbox.exec(["cat", "file"]).await.unwrap().stdout, b"old");
    sandbox.destroy().await.unwrap();
}

#[tokio::test]
async fn a_snapshot_of_its_own_kind_goes_back_to_it() {
    let (_root, broker, _backend, sandbox) = relayed().await;
    let snapshot = sandbox.snapshot().await.unwrap();
    assert_eq!((snapshot.kind.as_str(), snapshot.backend.as_deref()), ("custom", Some("relayed")));
    sandbox.destroy().await.unwrap();
    let restored = broker.create().snapshot(&snapshot).allow_unisolated(true).await.unwrap();
    assert_eq!(restored.read_text("file").await.unwrap(), "old");
    restored.destroy().await.unwrap();
    broker.delete_snapshot(snapshot).await.unwrap();
}

#[tokio::test]
async fn a_cut_in_a_write_keeps_the_old_file_and_the_next_call_reconnects() {
    let (_root, broker, backend, sandbox) = relayed().await;
    backend.allowance.store(1_000_000, Ordering::Relaxed);
    let flaky = broker.attach(sandbox.id(), Identity::default()).unwrap();
    let error = flaky.write_file("file", vec![b'n'; 5_000_000]).await.unwrap_err();
    assert_eq!(error.code(), ErrorCode::ConnectionLost, "{error}");
    assert_eq!(flaky.read_text("file").await.unwrap(), "old");
    sandbox.destroy().await.unwrap();
}

#[tokio::test]
async fn stdin_that_is_cut_short_never_looks_complete() {
    let (_root, broker, backend, sandbox) = relayed().await;
    backend.allowance.store(1_000_000, Ordering::Relaxed);
    let flaky = broker.attach(sandbox.id(), Identity::default()).unwrap();
    let error = flaky
        .exec(["sh", "-c", "cat >part && mv part file"])
        .stdin(vec![b'n'; 5_000_000])
        .await
        .unwrap_err();
    assert_eq!(error.code(), ErrorCode::ConnectionLost, "{error}");
    assert_eq!(flaky.exec(["cat", "file"]).await.unwrap().stdout, b"old");
    sandbox.destroy().await.unwrap();
}

#[tokio::test]
async fn a_guest_that_was_restarted_is_not_taken_for_the_old_one() {
    let (_root, broker, backend, sandbox) = relayed().await;
    backend.stop_guest().await;
    backend.start_guest().unwrap();
    let later = broker.attach(sandbox.id(), Identity::default()).unwrap();
    assert_eq!(later.exec(["true"]).await.unwrap_err().code(), ErrorCode::NotReady);
    sandbox.destroy().await.unwrap();
}

#[tokio::test]
async fn the_deadline_holds_on_the_host_when_the_guest_is_stuck() {
    let (_root, _broker, backend, sandbox) = relayed().await;
    backend.signal_guest(rustix::process::Signal::STOP);
    tokio::time::pause();
    let error = sandbox.exec(["true"]).timeout(Duration::from_secs(1)).await.unwrap_err();
    assert!(
        error.code() == ErrorCode::ConnectionLost && error.message().contains("stopped responding"),
        "{error}"
    );
    tokio::time::resume();
    backend.signal_guest(rustix::process::Signal::CONT);
    sandbox.destroy().await.unwrap();
}

#[tokio::test]
async fn a_backend_with_no_channel_refuses_exec_and_nothing_runs_on_the_host() {
    let root = tempfile::tempdir().unwrap();
    let broker =
        Broker::builder().state_dir(root.path().join("state")).backend(SshOnly).build().unwrap();
    let sandbox =
        broker.create().backend("ssh-only").set("ssh-only.host", "dev@box").await.unwrap();
    let report = serde_json::json!(sandboxer_core::build_reachability_report(
        &sandbox.status().await.unwrap()
    ));
    assert_eq!(report["reachability"], serde_json::json!({"ssh": "dev@box"}));
    assert_eq!(report["execution"], serde_json::json!({"mode": "ssh", "owner_exec": false}));

    let marker = root.path().join("ran");
    let error = sandbox.exec(["touch".as_ref(), marker.as_os_str()]).await.unwrap_err();
    assert_eq!(error.code(), ErrorCode::Unsupported);
    assert_eq!(sandbox.write_file(&marker, "").await.unwrap_err().code(), ErrorCode::Unsupported);
    assert!(!marker.exists());
}
