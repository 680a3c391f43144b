//! What each verb does: one call of the library, and a way to show its result.

mod changes;
mod command;
mod create;
mod host;
mod install;
mod live;
mod members;
mod operate;
mod snapshots;
mod transfer;

use clap::CommandFactory;
pub use command::CANNOT_RUN;
use sandboxer_core::{
    Broker, ErrorCode, Result, Sandbox, Transfer, build_reachability_report, cancellable,
};

use crate::args::{Cli, SnapshotsVerb, Target, Verb};
use crate::output::{self, Output};
use crate::progress::Meter;
use crate::signals::Signals;

pub struct Context {
    pub broker: Broker,
    pub output: Output,
}

impl Context {
    fn attach(&self, target: Target) -> Result<Sandbox> {
        let sandbox = self.broker.attach(target.id, target.identity.into())?;
        target.member.map_or(Ok(sandbox.clone()), |member| sandbox.as_member(member))
    }
}

/// Does work that shows its progress and that a signal cancels, shows the result, and returns the
/// exit code.
async fn long<T, F: IntoFuture<Output = Result<T>>>(
    work: impl FnOnce(&Meter) -> F,
    show: impl FnOnce(T) -> Result<()>,
) -> Result<u8> {
    let (mut signals, meter) = (Signals::catch()?, Meter::new());
    let result = cancellable(work(&meter), signals.arrival()).await;
    drop(meter);
    match (result, signals.exit_code()) {
        (Err(error), Some(code)) if error.code() == ErrorCode::Cancelled => Ok(code),
        // A change that was made in spite of a signal is reported as made.
        (result, _) => show(result?).map(|()| 0),
    }
}

/// Returns the exit code.
pub async fn dispatch(verb: Verb, cx: &Context) -> Result<u8> {
    let Context { broker, output } = cx;
    match verb {
        Verb::Run { sandbox, command, identity } => {
            return command::run(cx, sandbox, identity.into(), command).await;
        }
        Verb::Exec { target, command } => {
            return command::exec(cx, &cx.attach(target)?, command).await;
        }
        Verb::Shell { target, start } => {
            return live::in_terminal(cx, &cx.attach(target)?, start, &[], &mut Signals::catch()?)
                .await;
        }
        Verb::Attach { target, process } => {
            return live::attach(cx, &cx.attach(target)?, &process).await;
        }
        Verb::Forward { target, port, host_port } => {
            return live::forward(cx, &cx.attach(target)?, port, host_port).await;
        }
        Verb::Create { sandbox, identity } => {
            return create::detached(cx, sandbox, identity.into()).await;
        }
        Verb::Push { target, host_path, path } => {
            return transfer::copy(cx, cx.attach(target)?.upload(host_path, path)).await;
        }
        Verb::Pull { target, path, host_path, overwrite, max_bytes } => {
            let sandbox = cx.attach(target)?;
            let download =
                max_bytes.into_iter().fold(sandbox.download(path, host_path), Transfer::max_bytes);
            return transfer::copy(cx, download.overwrite(overwrite)).await;
        }
        Verb::Snapshot { target, label, kind, replace } => {
            return snapshots::take(cx, &cx.attach(target)?, label, kind, replace).await;
        }
        Verb::Snapshots { verb } => {
            return snapshots::manage(cx, verb.unwrap_or(SnapshotsVerb::List)).await;
        }
        Verb::Rollback { target, snapshot } => {
            return snapshots::rollback(cx, &cx.attach(target)?, &snapshot).await;
        }
        Verb::Fork { target, new } => return snapshots::fork(cx, target, new).await,
        Verb::Apply { diff, dir, dry_run } => return changes::apply(cx, diff, dir, dry_run).await,
        Verb::Undo { dir } => return changes::undo(cx, &dir).await,
        Verb::Gc { older_than, dry_run, all } => {
            return operate::gc(cx, older_than, dry_run, all).await;
        }
        Verb::Doctor { backend } => return host::doctor(cx, backend).await,
        Verb::Spawn { target, start, tty, argv } => {
            live::spawn(cx, &cx.attach(target)?, start, &argv, tty).await
        }
        Verb::Processes(target) => live::processes(cx, &cx.attach(target)?).await,
        Verb::Kill { target, process, signal } => {
            live::kill(cx, &cx.attach(target)?, &process, signal).await
        }
        Verb::Grant { target, name, sudo } => {
            output.show_record(&cx.attach(target)?.grant(name).sudo(sudo).await?)
        }
        Verb::Revoke { target, name } => members::revoke(cx, &cx.attach(target)?, &name).await,
        Verb::Members(target) => members::list(cx, &cx.attach(target)?).await,
        Verb::Diff { diff, stat } => changes::diff(cx, diff, stat).await,

        Verb::Serve(args) => crate::service::run(cx, args).await,
        Verb::Install { backend, yes } => install::run(cx, backend, yes).await,
        Verb::Get(sandbox) => output.show_record(&broker.get(sandbox.id).await?),
        Verb::Reachability(sandbox) => {
            output.show_record(&build_reachability_report(&broker.get(sandbox.id).await?))
        }
        Verb::SetTtl { target, ttl } => output.show_record(&cx.attach(target)?.set_ttl(ttl).await?),
        Verb::List { state, project } => operate::list(cx, state, project).await,
        Verb::Destroy(sandbox) => operate::destroy(cx, &sandbox.id).await,
        Verb::Audit(sandbox) => operate::audit(cx, &sandbox.id).await,
        Verb::Profiles { profile: None, .. } => host::profiles(cx),
        Verb::Profiles { profile: Some(profile), toml } => host::profile(cx, &profile, toml),
        Verb::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "sandboxer", &mut script);
            output::print(script)
        }
    }
    .map(|()| 0)
}
