//! Health checks.

use std::path::Path;
use std::time::Duration;

use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::fields::Fields;
use crate::{Error, ErrorCode, Result, Sandbox};

const DEFAULT_INTERVAL: Duration = Duration::from_secs(30);
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const DEFAULT_RETRIES: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// Only the last lines of it are ever shown.
const KEPT_OUTPUT: u64 = 64 << 10;

/// What a compose file says. The image's `HEALTHCHECK` gives the rest.
pub struct HealthSpec {
    test: Option<Vec<String>>,
    interval: Option<Duration>,
    timeout: Option<Duration>,
    start_period: Option<Duration>,
    retries: Option<u32>,
}

pub struct Health {
    argv: Vec<String>,
    interval: Duration,
    timeout: Duration,
    start_period: Duration,
    retries: u32,
}

impl HealthSpec {
    pub fn read(mut fields: Fields) -> Result<Self> {
        fields.skip(&["start_interval"]);
        let mut test = fields.words("test", |line| Some(vec!["CMD-SHELL".into(), line.into()]))?;
        if fields.flag("disable")? == Some(true) {
            test = Some(vec!["NONE".into()]);
        }
        let kind = test.as_ref().and_then(|test| test.first());
        if kind.is_some_and(|kind| !["NONE", "CMD", "CMD-SHELL"].contains(&kind.as_str())) {
            return Err(fields.wrong("test", "a list must start with CMD, CMD-SHELL or NONE"));
        }
        let spec = Self {
            test: test.filter(|test| !test.is_empty()),
            interval: fields.duration("interval")?,
            timeout: fields.duration("timeout")?,
            start_period: fields.duration("start_period")?,
            retries: fields.parsed("retries")?,
        };
        fields.finish().map(|()| spec)
    }

    /// The check of a service whose image has the settings `image`, if it has one.
    pub fn over(&self, image: &Value) -> Option<Health> {
        let own = &image["Healthcheck"];
        let strings = |list: &Value| serde_json::from_value::<Vec<String>>(list.clone()).ok();
        let test = self.test.clone().or_else(|| strings(&own["Test"]))?;
        let shell = strings(&image["Shell"]).unwrap_or(vec!["/bin/sh".into(), "-c".into()]);
        let argv = match test.split_first()? {
            (kind, argv) if kind == "CMD" => argv.into(),
            (kind, script) if kind == "CMD-SHELL" => [&shell, script].concat(),
            _ => return None,
        };
        // Zero stands for the default.
        let time = |given: Option<Duration>, key: &str| {
            let of_the_image = own[key].as_u64().map(Duration::from_nanos);
            given.into_iter().chain(of_the_image).find(|time| !time.is_zero())
        };
        let retries = own["Retries"].as_u64().and_then(|count| count.try_into().ok());
        Some(Health {
            argv,
            interval: time(self.interval, "Interval").unwrap_or(DEFAULT_INTERVAL),
            timeout: time(self.timeout, "Timeout").unwrap_or(DEFAULT_TIMEOUT),
            start_period: time(self.start_period, "StartPeriod").unwrap_or_default(),
            retries: self
                .retries
                .into_iter()
                .chain(retries)
                .find(|count| *count > 0)
                .unwrap_or(DEFAULT_RETRIES),
        })
    }
}

impl Health {
    /// Checks sooner and more often than Docker does, and gives up no sooner.
    pub async fn wait(&self, sandbox: &Sandbox, cwd: &Path) -> Result<()> {
        let started = Instant::now();
        let mut allowed =
            self.start_period.saturating_add(self.interval.saturating_mul(self.retries));
        let (mut failures, mut pause) = (0, FIRST_PAUSE);
        loop {
            let exec = sandbox.exec(&self.argv).cwd(cwd).merge_stderr(true).max_output(KEPT_OUTPUT);
            let result = exec.timeout(self.timeout).await;
            let result = result.map_err(|error| error.because("its health check cannot run"))?;
            if result.ok() {
                return Ok(());
            }
            failures += 1;
            if failures <= self.retries {
                allowed = allowed.saturating_add(result.duration);
            }
            if failures >= self.retries && started.elapsed() >= allowed {
                let message = format!("it is unhealthy: its check {}", result.failure());
                return Err(Error::new(ErrorCode::SetupFailed, message));
            }
            sleep(pause.min(self.interval)).await;
            pause = LONGEST_PAUSE.min(pause * 3 / 2);
        }
    }
}
