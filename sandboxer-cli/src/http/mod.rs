//! `sandboxer serve`: the resident owner, for a harness that should hold neither the state directory
//! nor an engine's socket.
//!
//! It adds a token to each sandbox, and narrows what a create may ask. Every other check is the broker's.

mod body;
mod connections;
mod large;
mod lines;
mod owner;
mod refusal;
mod reply;
mod routes;
mod socket;
mod table;
mod tokens;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use clap::builder::TypedValueParser;
use owner::Owner;
use rustix::process::{Resource, getrlimit, setrlimit};
use sandboxer_core::Result;

use crate::commands::Context;
use crate::commands::values::duration;
use crate::terminal::signals::Signals;

#[derive(Args)]
pub struct ServeArgs {
    /// Where to listen
    #[arg(long, value_name = "PATH")]
    pub socket: PathBuf,
    /// Let this group use the socket too
    #[arg(long)]
    pub group: Option<String>,
    /// A folder that repos may be taken from; can be repeated
    #[arg(long, value_name = "DIR")]
    pub allow_root: Vec<PathBuf>,
    /// A profile of yours to offer beside the built-in one; can be repeated
    #[arg(long, value_name = "NAME")]
    pub allow_profile: Vec<String>,
    /// How many sandboxes may be live
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = count())]
    pub max_sandboxes: usize,
    /// How many connections may be open
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = count())]
    pub max_connections: usize,
    /// How often to run gc
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = period)]
    pub gc_every: Duration,
    /// What gc removes: sandboxes that ended longer ago than this
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = duration)]
    pub gc_older_than: Duration,
}

fn count() -> impl TypedValueParser<Value = usize> {
    clap::builder::RangedU64ValueParser::new().range(1..=100_000)
}

fn period(text: &str) -> Result<Duration, String> {
    let period = duration(text)?;
    if period.is_zero() {
        return Err("it must be more than zero".into());
    }
    Ok(period)
}

pub async fn run(cx: &Context, args: ServeArgs) -> Result<()> {
    let mut signals = Signals::catch()?;
    raise_descriptor_limit(3 * args.max_connections + 2 * args.max_sandboxes + 256);
    let owner = Arc::new(Owner::new(cx.broker.clone(), &args)?);
    let socket = socket::Socket::bind(&args.socket, args.group.as_deref()).await?;
    let shown = args.socket.display().to_string();
    cx.output
        .show(&serde_json::json!({ "socket": shown }), || format!("listening on {shown}\n"))?;

    let router = routes::all().into_router(Arc::clone(&owner));
    let collect = async {
        loop {
            owner.collect(args.gc_older_than).await;
            tokio::time::sleep(args.gc_every).await;
        }
    };
    tokio::select! {
        () = connections::serve(socket, router, args.max_connections, signals.arrival()) => Ok(()),
        never = collect => never,
    }
}

fn raise_descriptor_limit(descriptors: usize) {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current =
        limit.current.map(|now| now.max(descriptors as u64).min(limit.maximum.unwrap_or(u64::MAX)));
    let _ = setrlimit(Resource::Nofile, limit);
}
