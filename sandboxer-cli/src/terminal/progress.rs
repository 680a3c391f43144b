//! Progress on stderr, for work that turns out to be long.

use std::io::{self, IsTerminal, Write};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{HumanBytes, HumanCount, ProgressBar, ProgressStyle};
use sandboxer_core::Progress;

use crate::terminal::table;

/// How long work goes unreported, and how often it is reported from then on: on a terminal, where
/// one line is redrawn, and in a log, where each report stays.
const TERMINAL: (Duration, Duration) = (Duration::from_millis(300), Duration::from_millis(100));
const LOG: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(5));

/// Shows progress until it is dropped.
pub struct Meter(Arc<Display>);

struct Display {
    spinner: Option<ProgressBar>,
    interval: Duration,
    next: Mutex<Instant>,
}

impl Meter {
    pub fn new() -> Self {
        let spinner = io::stderr().is_terminal().then(ProgressBar::new_spinner);
        let (quiet, interval) = if spinner.is_some() { TERMINAL } else { LOG };
        Self(Arc::new(Display { spinner, interval, next: Mutex::new(Instant::now() + quiet) }))
    }

    pub fn listener(&self) -> impl Fn(Progress) + Send + Sync + use<> {
        let display = Arc::clone(&self.0);
        move |progress| match progress {
            Progress::Copying { files, bytes, .. } if display.is_due() => {
                display.show(format!(
                    "copying: {} files, {}",
                    HumanCount(files),
                    HumanBytes(bytes)
                ));
            }
            // The last report is followed by a wait, and so must not be one that is skipped.
            Progress::Pulling { image, status, bytes, total: total @ 1.., .. }
                if display.is_due() || bytes >= total && display.spinner.is_some() =>
            {
                display.show_part(format!("{status} {image}"), bytes, total);
            }
            // A pull is always long, so its start is shown at once.
            Progress::Pulling { image, status, total: 0, .. }
                if status.is_empty() || display.is_due() =>
            {
                display.show(format!("pulling {image} {status}").trim_end().into());
            }
            // What a cached step would report is over before it could be read.
            Progress::Building { instruction, step, steps, is_cached: false, .. }
                if !instruction.to_ascii_uppercase().starts_with("FROM ") =>
            {
                display.announce(format!("step {step} of {steps}: {instruction}"));
            }
            Progress::BuildOutput { bytes, .. } if display.is_due() => {
                let text = String::from_utf8_lossy(bytes);
                if let Some(line) = text.rsplit(['\n', '\r']).find(|line| !line.trim().is_empty()) {
                    display.show(line.chars().filter(|c| !c.is_control()).take(100).collect());
                }
            }
            // Nothing more will be heard until it ends, however long that takes.
            Progress::Setup { argv, .. } if display.spinner.is_some() => {
                display.show(format!("setup: {}", table::command_line(argv)));
            }
            Progress::Waiting { service, until, .. } if display.spinner.is_some() => {
                display.show(format!("waiting until {service} is {until}"));
            }
            Progress::Engine { step, .. } if display.spinner.is_some() => display.show(step.into()),
            _ => {}
        }
    }
}

impl Display {
    fn is_due(&self) -> bool {
        let mut next = self.next.lock().unwrap_or_else(PoisonError::into_inner);
        let now = Instant::now();
        let is_due = now >= *next;
        if is_due {
            *next = now + self.interval;
        }
        is_due
    }

    /// Shows how many of `total` bytes are done: on a terminal, as a bar.
    fn show_part(&self, message: String, bytes: u64, total: u64) {
        let Some(bar) = &self.spinner else {
            return self.show(format!("{message}: {} of {}", HumanBytes(bytes), HumanBytes(total)));
        };
        self.show(message);
        if let Ok(style) =
            ProgressStyle::with_template("{spinner} {msg} {wide_bar} {bytes} of {total_bytes}")
        {
            bar.set_style(style);
        }
        bar.set_length(total);
        bar.set_position(bytes);
    }

    /// Writes a line that stays.
    fn announce(&self, message: String) {
        let write = || drop(writeln!(io::stderr(), "sandboxer: {message}"));
        self.spinner.as_ref().map_or_else(write, |spinner| spinner.suspend(write));
    }

    fn show(&self, message: String) {
        match &self.spinner {
            Some(spinner) => {
                if spinner.message().is_empty() {
                    spinner.enable_steady_tick(self.interval);
                }
                spinner.set_style(ProgressStyle::default_spinner());
                spinner.set_message(message);
            }
            None => drop(writeln!(io::stderr(), "sandboxer: {message}")),
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.0.spinner.iter().for_each(ProgressBar::finish_and_clear);
    }
}
