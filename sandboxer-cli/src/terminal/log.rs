//! The library's log, on stderr.

use tracing::level_filters::LevelFilter;
use tracing::{Event, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::FormatFields;
use tracing_subscriber::fmt::format::{DefaultFields, FmtSpan, Writer};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::prelude::*;

use super::{output, table};

/// Shows what `SANDBOXER_LOG` asks for. Without that, it shows the warnings if `with_warnings`.
pub fn start(with_warnings: bool) {
    let asked = std::env::var("SANDBOXER_LOG").ok().and_then(|it| it.parse::<Targets>().ok());
    if let Some(filter) = asked {
        let format = tracing_subscriber::fmt::layer()
            .with_writer(std::io::stderr)
            .with_span_events(FmtSpan::CLOSE);
        let _ = tracing_subscriber::registry().with(format.with_filter(filter)).try_init();
    } else if with_warnings {
        let _ =
            tracing_subscriber::registry().with(Warnings.with_filter(LevelFilter::WARN)).try_init();
    }
}

/// Shows each event as one of our own warnings.
struct Warnings;

impl<S: Subscriber> Layer<S> for Warnings {
    fn on_event(&self, event: &Event, _: Context<S>) {
        let mut text = String::new();
        if DefaultFields::new().format_fields(Writer::new(&mut text), event).is_ok() {
            // It may quote a program inside.
            output::warn(table::escape(&text));
        }
    }
}
