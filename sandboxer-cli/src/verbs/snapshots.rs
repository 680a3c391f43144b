//! `snapshot`, `snapshots`, `rollback` and `fork`.

use indicatif::HumanBytes;
use sandboxer_core::{Identity, Import, Result, Sandbox, SnapKind, Snapshot, TakeSnapshot};
use serde_json::json;

use super::Context;
use crate::args::{ForkIdentity, SnapshotsVerb, Target};
use crate::progress::Meter;
use crate::signals::Signals;
use crate::{output, table};

pub async fn take(
    cx: &Context,
    sandbox: &Sandbox,
    label: Option<String>,
    kind: Option<SnapKind>,
    replace: bool,
) -> Result<u8> {
    let take = label.into_iter().fold(sandbox.snapshot().replace(replace), TakeSnapshot::label);
    let take = kind.into_iter().fold(take, TakeSnapshot::kind);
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

pub async fn rollback(cx: &Context, sandbox: &Sandbox, snapshot: &str) -> Result<u8> {
    let id = sandbox.id();
    super::long(
        |meter| sandbox.rollback(snapshot).on_progress(meter.listener()),
        |Snapshot { snapshot_id: replaced, .. }| {
            let report = json!({ "sandbox_id": id, "snapshot": snapshot, "replaced": replaced });
            cx.output.show(&report, || {
                format!("rolled {id} back to {snapshot}; to undo that, roll back to {replaced}\n")
            })
        },
    )
    .await
}

pub async fn fork(cx: &Context, target: Target, new: ForkIdentity) -> Result<u8> {
    let mut identity = Identity::from(target.identity.clone());
    let sandbox = cx.attach(target)?;
    identity.actor = new.new_actor.unwrap_or(identity.actor);
    identity.project = new.new_project.unwrap_or(identity.project);
    identity.session_id = new.new_session_id.or(identity.session_id);
    identity.run_id = new.new_run_id.or(identity.run_id);

    let (mut signals, meter) = (Signals::catch()?, Meter::new());
    let fork = sandbox.fork().identity(identity).detach(true).on_progress(meter.listener());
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

pub async fn manage(cx: &Context, verb: SnapshotsVerb) -> Result<u8> {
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
            let import = label
                .into_iter()
                .fold(broker.import_snapshot(file).replace(replace), Import::label);
            let import = project.into_iter().fold(import, Import::project);
            let import = max_bytes.into_iter().fold(import, Import::max_bytes);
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
