//! The library's `tracing` events, kept until a Python thread takes them for `logging`.

use std::collections::VecDeque;
use std::fmt::{Debug, Write};
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use pyo3::prelude::*;
use sandboxer_core::embed::PerProcess;
use tracing::field::Field;
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber, span};

/// Every wait takes them, so this is only reached by work that nobody waits for.
const MAX_KEPT: usize = 1000;

/// The level of Python's logger, as of the last look.
static THRESHOLD: AtomicI32 = AtomicI32::new(30);

fn kept() -> MutexGuard<'static, VecDeque<(i32, String)>> {
    static KEPT: PerProcess<Mutex<VecDeque<(i32, String)>>> = PerProcess::new();
    KEPT.get_or_init(Mutex::default).lock().unwrap_or_else(PoisonError::into_inner)
}

/// This module has its own copy of `tracing`, so it takes nothing from any other extension.
pub fn install() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| drop(tracing::subscriber::set_global_default(Keeper)));
}

#[pyfunction]
pub fn take_log(threshold: i32) -> Vec<(i32, String)> {
    THRESHOLD.store(threshold, Ordering::Relaxed);
    std::mem::take(&mut *kept()).into()
}

fn python_level(metadata: &Metadata) -> i32 {
    match *metadata.level() {
        Level::ERROR => 40,
        Level::WARN => 30,
        Level::INFO => 20,
        Level::DEBUG => 10,
        Level::TRACE => 5,
    }
}

/// `logging` has no spans, and the library's events name their sandbox themselves.
struct Keeper;

impl Subscriber for Keeper {
    fn register_callsite(&self, metadata: &Metadata) -> Interest {
        if metadata.is_event() { Interest::sometimes() } else { Interest::never() }
    }

    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.is_event() && python_level(metadata) >= THRESHOLD.load(Ordering::Relaxed)
    }

    fn event(&self, event: &Event) {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ = match field.name() {
                "message" => write!(text, "{value:?}"),
                name => write!(text, " {name}={value:?}"),
            };
        });
        let mut kept = kept();
        if kept.len() == MAX_KEPT {
            kept.pop_front();
        }
        kept.push_back((python_level(event.metadata()), text));
    }

    fn new_span(&self, _: &span::Attributes) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}
