//! What sandboxer's own bindings and CLI share. It is no part of the public API, and may change at any time.

use std::sync::OnceLock;

use sandboxer_guest::error::Context;
use tokio::runtime::{Builder, Runtime};

use crate::model::options::*;
use crate::{Broker, Result, SandboxId, SnapKind};

pub use bytes::Bytes;

#[cfg(feature = "schema")]
pub use crate::backends::profile_schema;
pub use crate::connection::exec::Taker;
pub use crate::model::{at_home, failure, output_text};
pub use crate::sandbox::chunks_to;
pub use crate::task::{PerProcess, blocking};

/// A request's builder, which takes all its options as one struct.
pub trait WithOptions {
    /// The struct from [`crate::options`].
    type Options;

    /// Sets the options. Call it before any single setter, whose value it may replace.
    #[must_use]
    fn with_options(self, options: Self::Options) -> Self;
}

/// For the builders that hold the struct itself.
macro_rules! held {
    ($($builder:ident: $options:ty,)*) => {$(
        impl WithOptions for crate::$builder<'_> {
            type Options = $options;

            fn with_options(mut self, options: $options) -> Self {
                self.options = options;
                self
            }
        }
    )*};
}

held! {
    Audit: AuditOptions,
    Exec: ExecOptions,
    OpenShell: ExecOptions,
    Spawn: SpawnOptions,
    ReadFile: ReadFileOptions,
    WriteFile: WriteFileOptions,
    Remove: RemoveOptions,
    Transfer: TransferOptions,
    Compare: DiffOptions,
    SetNetwork: NetworkOptions,
}

/// For the builders that have a setter named as each field: first the optional fields, in the order
/// in which they are set, then the flags. A field that is not listed does not compile.
macro_rules! through_setters {
    ($($builder:ty: $options:ident [$($optional:ident),*] [$($flag:ident),*],)*) => {$(
        impl WithOptions for $builder {
            type Options = $options;

            fn with_options(mut self, $options { $($optional,)* $($flag,)* }: $options) -> Self {
                $(if let Some(value) = $optional {
                    self = self.$optional(value);
                })*
                $(self = self.$flag($flag);)*
                self
            }
        }
    )*};
}

through_setters! {
    crate::Create<'_>: CreateOptions
        [name, profile, repo, snapshot, overrides, backend, image, build, ttl, identity, state_dir]
        [detach, allow_unisolated],
    crate::Up<'_>: UpOptions
        [name, project_dir, env, profile, overrides, ttl, identity, state_dir]
        [detach],
    crate::Fork<'_>: ForkOptions [name, identity] [detach],
    crate::TakeSnapshot<'_>: SnapshotOptions [label, kind] [replace],
    crate::Export<'_>: ExportOptions [] [with_secrets],
    crate::Import<'_>: ImportOptions [label, project, max_bytes] [replace],
    crate::PullImage<'_>: PullImageOptions [max_bytes] [],
    crate::ImportImage<'_>: ImportImageOptions [name, max_bytes] [],
    crate::ExportImage<'_>: ExportOptions [] [with_secrets],
    crate::BuildImage<'_>: BuildImageOptions
        [dockerfile, target, args, name, network]
        [no_cache, with_secrets],
    crate::PruneImages<'_>: PruneImagesOptions [] [dry_run],
    crate::Apply<'_>: ApplyOptions [] [dry_run, merge],
    crate::Resume<'_>: ResumeOptions [ttl] [detach],
    crate::SyncRepo<'_>: SyncOptions [] [merge],
    crate::Read<'_>: ReadOptions [stream, timeout] [],
    crate::Wait<'_>: WaitOptions [timeout] [],
    crate::OpenForward<'_>: ForwardOptions [host_port] [shared],
    crate::Grant<'_>: GrantOptions [] [sudo],
    crate::List<'_>: ListOptions [state, project] [],
    crate::Doctor<'_>: DoctorOptions [backend] [],
    crate::Gc<'_>: GcOptions [older_than] [dry_run, all],
}

options! {
    /// How to take a snapshot. `model` cannot declare this, since `SnapKind` is of a later room.
    SnapshotOptions {
        /// A name for the snapshot.
        pub label: Option<String>,
        /// What the snapshot holds.
        pub kind: Option<SnapKind>,
        /// Takes the label from any snapshot that has it.
        pub replace: bool,
    }
}

/// A shell's run as the exec that it is. Of `options`, a run has only its limits and `merge_stderr`.
pub fn run_as_exec(crate::Run(mut exec): crate::Run, options: ExecOptions) -> crate::Exec {
    let ExecOptions { timeout, max_output, merge_stderr, .. } = options;
    exec.options = ExecOptions { timeout, max_output, merge_stderr, ..exec.options };
    exec
}

/// The first key in which a sandbox has other walls than `create` would give it.
pub fn difference(
    broker: &Broker,
    create: &crate::Create,
    id: &SandboxId,
) -> Result<Option<&'static str>> {
    create.difference_from(broker.manager(), id)
}

/// The warnings in the status of a sandbox that has just been made, for less than a status costs.
pub fn warnings(sandbox: &crate::Sandbox) -> Vec<String> {
    sandbox.recorded_warnings().unwrap_or_default()
}

/// Whether a sandbox's diff would show anything, for a listing. It writes nothing to the audit log.
/// `None` if that cannot be told, or only by starting a container or a machine.
pub async fn has_changes(broker: &Broker, id: &SandboxId) -> Option<bool> {
    let status = broker.get(id).await.ok()?;
    let sandbox = broker.attach(id, status.identity).ok()?;
    let record = sandbox.manager().folder(id).ok()?.read().ok()?;
    sandbox.has_changes(&record).await.ok()
}

/// The work is waiting, and copying bytes between sockets. More threads would only sit idle.
const MAX_WORKERS: usize = 4;

/// A runtime for a host that has none. It is started on first use, again in a forked child, and
/// never shut down: nothing waits for its threads when the process exits.
pub fn runtime() -> Result<&'static Runtime> {
    static RUNTIME: PerProcess<OnceLock<Runtime>> = PerProcess::new();
    let cell = RUNTIME.get_or_init(OnceLock::new);
    if let Some(runtime) = cell.get() {
        return Ok(runtime);
    }
    let workers = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_WORKERS);
    let built = Builder::new_multi_thread()
        .worker_threads(workers)
        .thread_name("sandboxer")
        .enable_all()
        .build();
    if let Err(spare) = cell.set(built.context(|| "cannot start sandboxer's threads")?) {
        spare.shutdown_background();
    }
    runtime()
}
