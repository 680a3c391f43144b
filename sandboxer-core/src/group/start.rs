//! Starting the commands of a group's services, each once those that it depends on are ready for it.

use std::time::Duration;

use futures_util::future::try_join_all;
use sandboxer_guest::wire::Restart;
use tokio::sync::{Mutex, SetOnce};
use tokio::time::{sleep, timeout};

use super::images::ServiceImage;
use super::of_service;
use super::spec::{Condition, Spec};
use crate::compose::mistake;
use crate::model::{Listener, format_duration};
use crate::{Error, ErrorCode, ExecResult, Process, Progress, Result, Sandbox};

/// How often it looks whether a command has been started again.
const RESTART_CHECK: Duration = Duration::from_millis(100);

pub struct Startup<'a> {
    pub spec: &'a Spec,
    pub images: &'a [ServiceImage],
    pub sandboxes: &'a [Sandbox],
    pub listener: &'a Listener,
    /// How long a service may take that others wait for the end of.
    pub time_limit: Duration,
}

/// Fails if a service waits for the health of one that has no check.
pub fn check(spec: &Spec, images: &[ServiceImage]) -> Result<()> {
    let unchecked = spec.services.iter().zip(images).filter(|(_, image)| image.health.is_none());
    match unchecked
        .map(|(service, _)| &service.name)
        .find(|name| is_needed(spec, name, Condition::Healthy))
    {
        Some(name) => Err(mistake(format!(
            "a service waits for {name:?} to be healthy, which has no health check"
        ))),
        None => Ok(()),
    }
}

fn is_needed(spec: &Spec, name: &str, condition: Condition) -> bool {
    let mut needs = spec.services.iter().flat_map(|service| &service.needs);
    needs.any(|need| need.0 == name && need.1 == condition)
}

/// For one service: whether it has met each [`Condition`].
type Milestones = [SetOnce<()>; 3];

impl Startup<'_> {
    /// Returns once every service runs, and is healthy if it has a check.
    pub async fn run(&self) -> Result<()> {
        let services = &self.spec.services;
        let reached: Vec<Milestones> = services.iter().map(|_| Default::default()).collect();
        let starts = (0..services.len())
            .map(|number| of_service(&services[number].name, self.start(number, &reached)));
        let processes = try_join_all(starts.collect::<Vec<_>>()).await?;
        // One with no check may have failed while the others were starting.
        for (service, process) in services.iter().zip(processes) {
            let Some(process) = process.filter(|_| service.restart == Restart::Never) else {
                continue;
            };
            if let Some(result) = process.poll().await?.filter(|result| result.exit_code != Some(0))
            {
                return of_service(&service.name, async { Err(ended(&result)) }).await;
            }
        }
        Ok(())
    }

    async fn start(&self, number: usize, reached: &[Milestones]) -> Result<Option<Process>> {
        let (service, image, sandbox) =
            (&self.spec.services[number], &self.images[number], &self.sandboxes[number]);
        for (name, condition) in &service.needs {
            if let Some(other) = self.spec.number_of(name) {
                reached[other][*condition as usize].wait().await;
            }
        }
        let reach = |condition: Condition| _ = reached[number][condition as usize].set(());
        let tell = |until| self.listener.tell(Progress::Waiting { service: &service.name, until });
        let process = sandbox.start_command().await?;
        reach(Condition::Started);

        let is_a_job = is_needed(self.spec, &service.name, Condition::Completed);
        let restarted = Mutex::new(None);
        let last_exit = async || match &process {
            Some(process) => last_exit(sandbox, process.clone(), service.restart, &restarted).await,
            None => std::future::pending().await,
        };
        let is_checked = !is_a_job || is_needed(self.spec, &service.name, Condition::Healthy);
        if let Some(health) = image.health.as_ref().filter(|_| is_checked) {
            tell("healthy");
            tokio::select! {
                healthy = health.wait(sandbox, &image.workdir) => {
                    let exit = restarted.lock().await.take();
                    healthy.map_err(|error| with_restart(error, exit))?
                }
                result = last_exit() => return Err(ended(&result?).because("before it was healthy")),
            }
            reach(Condition::Healthy);
        }
        if is_a_job && process.is_some() {
            tell("done");
            let late = |_| {
                let message =
                    format!("its command did not end within {}", format_duration(self.time_limit));
                Error::new(ErrorCode::SetupFailed, message)
                    .with_hint("raise exec.timeout in the profile")
            };
            let result = timeout(self.time_limit, last_exit()).await.map_err(late)??;
            if result.exit_code != Some(0) {
                return Err(ended(&result));
            }
        }
        reach(Condition::Completed);
        Ok(process)
    }
}

/// Waits for the exit that no restart follows. The latest of the others is kept in `restarted`.
async fn last_exit(
    sandbox: &Sandbox,
    mut process: Process,
    restart: Restart,
    restarted: &Mutex<Option<ExecResult>>,
) -> Result<ExecResult> {
    let mut restarts = 0;
    loop {
        let result = process.wait().await?;
        if !restart.follows(result.exit_code != Some(0), restarts) {
            return Ok(result);
        }
        *restarted.lock().await = Some(result);
        restarts += 1;
        // Nobody else has the sandbox yet, so its next process is the command's.
        process = loop {
            let mut later =
                sandbox.processes().await?.into_iter().skip_while(|it| it.id() != process.id());
            match later.nth(1) {
                Some(next) => break next,
                None => sleep(RESTART_CHECK).await,
            }
        };
    }
}

fn ended(result: &ExecResult) -> Error {
    Error::new(ErrorCode::SetupFailed, format!("its command {}", result.failure()))
}

/// Adds why a command was last restarted, which says more than that its check cannot reach it.
fn with_restart(error: Error, exit: Option<ExecResult>) -> Error {
    let Some(exit) = exit else { return error };
    let code = error.code();
    error.reword(code, |check| {
        format!("{check}\nits command was restarted after it {}", exit.failure())
    })
}
