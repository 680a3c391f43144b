//! `create`, and the first step of `run`.

use sandboxer_core::{Identity, Result, Sandbox, Status};

use super::Context;
use crate::args::SandboxArgs;
use crate::output;
use crate::progress::Meter;
use crate::signals::Signals;

pub async fn detached(cx: &Context, args: SandboxArgs, identity: Identity) -> Result<u8> {
    let mut signals = Signals::catch()?;
    match create(cx, args, identity, true, &mut signals).await {
        Ok((_, status)) => cx.output.show_record(&status).map(|()| 0),
        Err(error) => signals.exit_code().ok_or(error),
    }
}

pub async fn create(
    cx: &Context,
    args: SandboxArgs,
    identity: Identity,
    detach: bool,
    signals: &mut Signals,
) -> Result<(Sandbox, Status)> {
    let mut create = cx
        .broker
        .create()
        .identity(identity)
        .detach(detach)
        .allow_unisolated(args.allow_unisolated);
    create = args.profile.into_iter().fold(create, |create, profile| create.profile(profile));
    create = args.repo.or(args.input).into_iter().fold(create, |create, repo| create.repo(repo));
    create = args.snapshot.into_iter().fold(create, |create, name| create.snapshot(name));
    create = args.set.into_iter().fold(create, |create, (key, value)| create.set(key, value));
    create = args.backend.into_iter().fold(create, |create, backend| create.backend(backend));
    create = args.image.into_iter().fold(create, |create, image| create.image(image));
    create = args.ttl.into_iter().fold(create, |create, ttl| create.ttl(ttl));

    let meter = Meter::new();
    let sandbox = create.on_progress(meter.listener()).cancel_on(signals.arrival()).await?;
    drop(meter);
    let status = sandbox.status().await?;
    status.warnings.iter().for_each(output::warn);
    output::withheld(&status.withheld, "workspace.include brings those that it lists");
    Ok((sandbox, status))
}
