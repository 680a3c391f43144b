//! `snapshot`, `snapshots`, `rollback` and `fork`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use indicatif::HumanBytes;
use sandboxer_core::embed::{SnapshotOptions, WithOptions};
use sandboxer_core::options::{ForkOptions, ImportOptions};
use sandboxer_core::{Identity, Result, Sandbox, SnapKind, Snapshot};
use serde_json::json;

use super::Context;
use super::target::Target;
use super::values::size;
use crate::terminal::progress::Meter;
use crate::terminal::signals::Signals;
use crate::terminal::{output, table};

#[derive(Subcommand)]
pub enum Verb {
    /// Save a sandbox's files as they are now
    Snapshot {
        #[command(flatten)]
        target: Target,
        /// A name for the snapshot
        label: Option<String>,
        /// filesystem, workspace, podman, docker or multipass [default: the backend's own, else filesystem]
        #[arg(long)]
        kind: Option<SnapKind>,
        /// Take the label from any snapshot that has it
        #[arg(long, requires = "label")]
        replace: bool,
    },
    /// List, export, import and delete snapshots
    Snapshots {
        #[command(subcommand)]
        verb: Option<SnapshotsVerb>,
    },
    /// Return a sandbox's files to a snapshot or to the start, and end every process
    Rollback {
        #[command(flatten)]
        target: Target,
        /// The id or the label of the snapshot
        #[arg(required_unless_present = "start")]
        snapshot: Option<String>,
        /// Undo all that `diff` shows, and in an image on namespace all else too, with no need of a snapshot
        #[arg(long, conflicts_with = "snapshot")]
        start: bool,
    },
    /// Create a sandbox with the files that another has now
    Fork {
        #[command(flatten)]
        target: Target,
        /// A name for the fork
        #[arg(long)]
        name: Option<String>,
        #[command(flatten)]
        new: ForkIdentity,
    },
}

#[derive(Subcommand)]
pub enum SnapshotsVerb {
    /// List them, oldest first
    List,
    /// Write one to a file
    Export {
        /// Its id or its label
        snapshot: String,
        /// The file to write
        file: PathBuf,
        /// Also export files of credentials, and every variable of the profile
        #[arg(long)]
        with_secrets: bool,
    },
    /// Add the one in a file
    Import {
        /// A file from `export`
        file: PathBuf,
        /// A label for it [default: the one in the file]
        #[arg(long)]
        label: Option<String>,
        /// The project that the label belongs to [default: the one in the file]
        #[arg(long, env = "SANDBOXER_PROJECT")]
        project: Option<String>,
        /// Take the label from any snapshot that has it
        #[arg(long)]
        replace: bool,
        /// Give up if it expands to more than this [default: 64GiB]
        #[arg(long, value_name = "SIZE", value_parser = size)]
        max_bytes: Option<u64>,
    },
    /// Delete one; sandboxes that were made from it go on working
    Delete {
        /// Its id or its label
        snapshot: String,
    },
}

#[derive(Args)]
#[command(next_help_heading = "The fork's identity, where it differs")]
pub struct ForkIdentity {
    /// Who acts
    #[arg(long, value_name = "ACTOR")]
    pub new_actor: Option<String>,
    /// On what
    #[arg(long, value_name = "PROJECT")]
    pub new_project: Option<String>,
    /// The harness's session
    #[arg(long, value_name = "SESSION_ID")]
    pub new_session_id: Option<String>,
    /// The harness's run
    #[arg(long, value_name = "RUN_ID")]
    pub new_run_id: Option<String>,
}

impl Verb {
    /// Returns the exit code.
    pub async fn run(self, cx: &Context) -> Result<u8> {
        match self {
            Self::Snapshot { target, label, kind, replace } => {
                take(cx, &cx.attach(target)?, SnapshotOptions { label, kind, replace }).await
            }
            Self::Snapshots { verb } => manage(cx, verb.unwrap_or(SnapshotsVerb::List)).await,
            Self::Rollback { target, snapshot, .. } => {
                rollback(cx, &cx.attach(target)?, snapshot.as_deref()).await
            }
            Self::Fork { target, name, new } => fork(cx, target, name, new).await,
        }
    }
}

async fn take(cx: &Context, sandbox: &Sandbox, options: SnapshotOptions) -> Result<u8> {
    let take = sandbox.snapshot().with_options(options);
    super::long(
        |meter| take.on_progress(meter.listener()),
        |snapshot| {
            for path in &snapshot.omits {
                match path.parent() {
                    Some(_) => output::warn(format_args!("the snapshot omits {path:?}")),
                    None => output::warn(format_args!(
                        "the snapshot omits all but the workspace, the home, /tmp and /var/tmp"
                    )),
                }
            }
            cx.output.show_record(&snapshot)
        },
    )
    .await
}

/// With no snapshot, it goes back to the start.
async fn rollback(cx: &Context, sandbox: &Sandbox, snapshot: Option<&str>) -> Result<u8> {
    let id = sandbox.id();
    let show = |Snapshot { snapshot_id: replaced, .. }| {
        let report = json!({ "sandbox_id": id, "snapshot": snapshot, "replaced": replaced });
        cx.output.show(&report, || {
            let to = snapshot.unwrap_or("the start");
            format!("rolled {id} back to {to}; to undo that, roll back to {replaced}\n")
        })
    };
    match snapshot {
        Some(snapshot) => {
            super::long(|meter| sandbox.rollback(snapshot).on_progress(meter.listener()), show)
                .await
        }
        None => super::long(|_| sandbox.rollback_to_start(), show).await,
    }
}

async fn fork(cx: &Context, target: Target, name: Option<String>, new: ForkIdentity) -> Result<u8> {
    let mut identity = Identity::from(target.identity.clone());
    let sandbox = cx.attach(target)?;
    identity.actor = new.new_actor.unwrap_or(identity.actor);
    identity.project = new.new_project.unwrap_or(identity.project);
    identity.session_id = new.new_session_id.or(identity.session_id);
    identity.run_id = new.new_run_id.or(identity.run_id);

    let mut signals = Signals::catch()?;
    let meter = Meter::new();
    let options = ForkOptions { name, identity: Some(identity), detach: true };
    let fork = sandbox.fork().with_options(options).on_progress(meter.listener());
    let forked = fork.cancel_on(signals.arrival()).await;
    drop(meter);
    match forked {
        Ok(fork) => {
            let status = fork.status().await?;
            status.warnings.iter().for_each(output::warn);
            cx.output.show_record(&status).map(|()| 0)
        }
        Err(error) => signals.exit_code().ok_or(error),
    }
}

async fn manage(cx: &Context, verb: SnapshotsVerb) -> Result<u8> {
    let Context { broker, output } = cx;
    match verb {
        SnapshotsVerb::List => {
            let snapshots = broker.snapshots().await?;
            let heading = ["ID", "LABEL", "PROJECT", "KIND", "SIZE", "CREATED", "SANDBOX"];
            output.show(&snapshots, || table::rows(heading, snapshots.iter().map(row))).map(|()| 0)
        }
        SnapshotsVerb::Export { snapshot, file, with_secrets } => {
            let export = broker.export_snapshot(snapshot, &file).with_secrets(with_secrets);
            super::long(
                |meter| export.on_progress(meter.listener()),
                |snapshot| {
                    if !snapshot.withheld.is_empty() {
                        let withheld = &snapshot.withheld;
                        output::note(format_args!(
                            "withheld {withheld:?}; --with-secrets exports them"
                        ));
                    }
                    output.show(&snapshot, || {
                        format!("exported {} to {file:?}\n", snapshot.snapshot_id)
                    })
                },
            )
            .await
        }
        SnapshotsVerb::Import { file, label, project, replace, max_bytes } => {
            let options = ImportOptions { label, project, replace, max_bytes };
            let import = broker.import_snapshot(file).with_options(options);
            super::long(
                |meter| import.on_progress(meter.listener()),
                |snapshot| output.show_record(&snapshot),
            )
            .await
        }
        SnapshotsVerb::Delete { snapshot } => {
            broker.delete_snapshot(&snapshot).await?;
            output
                .show(&json!({ "deleted": snapshot }), || format!("deleted {snapshot}\n"))
                .map(|()| 0)
        }
    }
}

fn row(snapshot: &Snapshot) -> [String; 7] {
    let unlabelled = if snapshot.automatic { "(before a rollback)" } else { "" };
    [
        snapshot.snapshot_id.clone(),
        snapshot.label.clone().unwrap_or(unlabelled.into()),
        snapshot.project.clone().unwrap_or_default(),
        snapshot.kind.to_string(),
        HumanBytes(snapshot.size).to_string(),
        format!("{:.0}", snapshot.created_at),
        snapshot.sandbox_id.to_string(),
    ]
}
