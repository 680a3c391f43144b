//! The tools that run commands.

use std::collections::BTreeMap;
use std::time::Duration;

use sandboxer_core::embed::WithOptions;
use sandboxer_core::options::{ExecOptions, SpawnOptions};
use sandboxer_core::{ErrorCode, Process, Result};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::time::Instant;

use super::session::Session;
use super::text::{self, MAX_ANSWER};
use super::{Call, invalid};

const MAX_WAIT: Duration = Duration::from_secs(60);
/// Output that comes with no longer gaps is one answer.
const GAP: Duration = Duration::from_millis(100);

/// Runs a command, waits for it, and gives its stdout and stderr together, with its exit code. Each call starts
/// afresh: a `cd` or an `export` does not last. Long output keeps its start and its end. For a server, use `spawn`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Exec {
    /// A shell command, such as `make test 2>&1 | tail`.
    command: Option<String>,
    /// In place of `command`: a program and its exact arguments.
    argv: Option<Vec<String>>,
    /// The folder to start in.
    cwd: Option<String>,
    /// Variables to set.
    env: Option<BTreeMap<String, String>>,
    /// Text for its stdin, which is otherwise empty.
    stdin: Option<String>,
    /// Seconds until it is killed. The default is usually 600.
    timeout: Option<f64>,
}

impl Call for Exec {
    async fn answer(self, session: &Session) -> Result<String> {
        let argv = argv(self.command, self.argv, session).await?;
        let options = ExecOptions {
            timeout: self.timeout.map(seconds).transpose()?,
            max_output: Some(MAX_ANSWER as u64),
            ..options(self.cwd, self.env).into()
        };
        let mut exec = session.sandbox.exec(argv).with_options(options);
        if let Some(stdin) = self.stdin {
            exec = exec.stdin(stdin);
        }
        let _turn = session.command_turn.lock().await;
        let result = exec.await?;
        let advice = if result.truncated {
            "; to see all output, send it to a file and use `read_file`"
        } else {
            ""
        };
        Ok(text::noted(&result.stdout_text(), &(text::ending(&result) + advice)))
    }
}

/// Starts a command in the background, such as a server or a long build, and gives its id for `read_process`
/// and `kill_process`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Spawn {
    /// A shell command, with no `&` at its end.
    command: Option<String>,
    /// In place of `command`: a program and its exact arguments.
    argv: Option<Vec<String>>,
    /// The folder to start in.
    cwd: Option<String>,
    /// Variables to set.
    env: Option<BTreeMap<String, String>>,
}

impl Call for Spawn {
    async fn answer(self, session: &Session) -> Result<String> {
        let argv = argv(self.command, self.argv, session).await?;
        let process = session.sandbox.spawn(argv).with_options(options(self.cwd, self.env)).await?;
        // No tool writes to it, so one that read its stdin would wait for ever.
        process.close_stdin().await?;
        Ok(format!("started {}", process.id()))
    }
}

/// Gives what a background process has printed since the last call, and says whether it still runs.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReadProcess {
    /// The id from `spawn`, such as `proc-1`.
    process_id: String,
    /// Seconds to wait if there is no new output, up to 60. The default is 1.
    wait: Option<f64>,
}

impl Call for ReadProcess {
    const ONLY_READS: bool = true;

    async fn answer(self, session: &Session) -> Result<String> {
        let process = find(&self.process_id, session).await?;
        let mut wait = seconds(self.wait.unwrap_or(1.0))?.clamp(GAP, MAX_WAIT);
        let (mut output, mut lost, end) = (Vec::new(), 0, Instant::now() + wait);
        let state = loop {
            match process.read().timeout(wait).max_bytes(MAX_ANSWER - output.len()).await {
                Ok(chunk) if chunk.data.is_empty() => break text::ending(&process.wait().await?),
                Ok(chunk) => {
                    lost += chunk.lost;
                    output.extend(chunk.data);
                }
                Err(error) if error.code() == ErrorCode::WaitTimeout => {
                    break "still running".into();
                }
                Err(error) => return Err(error),
            }
            if output.len() >= MAX_ANSWER || Instant::now() > end {
                break "there may be more output: call this again".into();
            }
            wait = GAP;
        };
        let gap = if lost > 0 {
            format!("[{lost} earlier bytes are no longer kept]\n")
        } else {
            String::new()
        };
        Ok(gap + &text::noted(&String::from_utf8_lossy(&output), &state))
    }
}

/// Kills a background process with all that it has started.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KillProcess {
    /// The id from `spawn`, such as `proc-1`.
    process_id: String,
}

impl Call for KillProcess {
    async fn answer(self, session: &Session) -> Result<String> {
        find(&self.process_id, session).await?.kill(9).await?;
        Ok(format!("{} has ended", self.process_id))
    }
}

async fn find(id: &str, session: &Session) -> Result<Process> {
    let mut known = session.processes.lock().await;
    if !known.contains_key(id) {
        known.insert(id.into(), session.sandbox.process(id).await?);
    }
    Ok(known[id].clone())
}

async fn argv(
    command: Option<String>,
    argv: Option<Vec<String>>,
    session: &Session,
) -> Result<Vec<String>> {
    match (command, argv) {
        (Some(command), None) => Ok(vec![session.shell().await?.into(), "-c".into(), command]),
        (None, Some(argv)) => Ok(argv),
        _ => Err(invalid("give either `command` or `argv`")),
    }
}

fn options(cwd: Option<String>, env: Option<BTreeMap<String, String>>) -> SpawnOptions {
    let env = env.into_iter().flatten().map(|(name, value)| (name.into(), value.into())).collect();
    SpawnOptions { cwd: cwd.map(Into::into), env, merge_stderr: true, ..SpawnOptions::default() }
}

fn seconds(count: f64) -> Result<Duration> {
    Duration::try_from_secs_f64(count)
        .map_err(|_| invalid(format!("{count} is no number of seconds")))
}
