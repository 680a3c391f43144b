//! What the cases stand on.

mod fixture;
pub mod role;
pub mod store;
mod target;

use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use anyhow::{Context, Result};
pub use fixture::{Fixture, Run, Sleeper};
pub use sandboxer_core::backend::Capability;
pub use sandboxer_core::{ErrorCode, Outcome, Sandbox, State};
pub use serde_json::{Value, json};
pub use target::{Target, needs};

type Body = for<'a> fn(&'a Fixture) -> Pin<Box<dyn Future<Output = Result<()>> + 'a>>;

pub struct Case {
    pub name: String,
    pub fits: fn(&Target) -> bool,
    pub body: Body,
}

/// Lists a module's cases, each with what it [`needs`].
macro_rules! cases {
    ($($name:ident $(: $($need:ident)&+)?,)*) => {
        pub fn cases() -> Vec<Case> {
            let module = module_path!().rsplit("::").next().unwrap();
            vec![$(Case {
                name: format!("{module}::{}", stringify!($name)),
                fits: |_target| true $($(&& _target.has(needs::$need))+)?,
                body: |fixture| Box::pin($name(fixture)),
            }),*]
        }
    };
}
pub(crate) use cases;

impl Case {
    pub fn run_on(&self, target: Arc<Target>) -> Result<()> {
        // So that a hang is a failure with a name. Under emulation, each create boots a machine.
        let limit = secs(if target.is_slow() { 900.0 } else { 180.0 });
        let limit = limit + secs(10.0 * kills().unwrap_or(0) as f64);
        let limit = limit + secs(60.0 * seeds().unwrap_or(0) as f64);
        let fixture = Fixture::new(target)?;
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        runtime.block_on(async {
            tokio::time::timeout(limit, (self.body)(&fixture)).await.context("the case hung")?
        })
    }
}

/// How many kills a long run of the fault case asks for.
pub fn kills() -> Option<u64> {
    std::env::var("SANDBOXER_TEST_KILLS").ok().map(|count| count.parse().unwrap())
}

/// How many seeds a long run of the model asks for.
pub fn seeds() -> Option<u64> {
    std::env::var("SANDBOXER_TEST_SEEDS").ok().map(|count| count.parse().unwrap())
}

/// What `tests/rig` says of its backend.
pub fn rig(name: &str) -> String {
    std::env::var(format!("SANDBOXER_TEST_{name}")).expect(name)
}

pub fn secs(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

/// The stdout of a shell script that must succeed.
pub async fn sh(sandbox: &Sandbox, script: &str) -> Result<String> {
    Ok(sandbox.exec(["sh", "-c", script]).await?.check().context(script.to_owned())?.stdout_text())
}

/// The error of a call that must fail with `code`.
#[track_caller]
pub fn fails<T: std::fmt::Debug>(
    result: sandboxer_core::Result<T>,
    code: ErrorCode,
) -> sandboxer_core::Error {
    let error = result.expect_err("the call should have failed");
    assert_eq!(error.code(), code, "{error}");
    error
}

/// Waits for something that has to happen soon.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    let started = Instant::now();
    while !holds().await? {
        anyhow::ensure!(started.elapsed() < secs(30.0), "it never happened that {what}");
        tokio::time::sleep(secs(0.02)).await;
    }
    Ok(())
}

pub async fn appears(sandbox: &Sandbox, path: &str) -> Result<()> {
    eventually(&format!("{path} appeared"), async || Ok(sandbox.stat(path).await.is_ok())).await
}

pub async fn reaches(t: &Fixture, id: &str, state: State) -> Result<()> {
    eventually(&format!("the state was {state}"), async || {
        Ok(t.broker.get(id).await?.state == state)
    })
    .await
}

/// Whether the process whose pid is in the file `pid_file` still exists inside.
pub async fn is_alive(sandbox: &Sandbox, pid_file: &str) -> Result<bool> {
    let pid = sandbox.read_text(pid_file).await?;
    Ok(sandbox.exec(["test", "-d", &format!("/proc/{}", pid.trim().parse::<u32>()?)]).await?.ok())
}

/// Bytes in which a slip of any length would show.
pub fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|index| ((index as u32).wrapping_mul(2_654_435_761) >> 24) as u8).collect()
}
