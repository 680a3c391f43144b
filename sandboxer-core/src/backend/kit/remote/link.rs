//! A way to run a line of `sh` on another machine, and the only lines that are ever run so.
//!
//! They hold nothing but our own text, a digest and a sandbox's id.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::PathBuf;
use std::time::Duration;

use sandboxer_guest::error::Context;
use sandboxer_guest::plan::launch::ShimPlan;

use crate::backend::SandboxContext;
use crate::backend::kit::launcher;
use crate::connection::Transport;
use crate::host::Tool;
use crate::state::{ProcessStamp, StateDir};
use crate::{Error, ErrorCode, Result};

/// Below the home folder there. A guest stays in it for the next sandbox.
const CACHE: &str = ".cache/sandboxer";
const ABSENT: &str = "no guest is on this ";

#[derive(Clone)]
pub struct Link {
    tool: Tool,
    /// What comes before the line.
    args: Vec<OsString>,
    /// Where lines run, if that is on this machine.
    home: Option<PathBuf>,
    /// Gives the cause and the fix for what the tool has said.
    explain: fn(Error) -> Error,
    program: PathBuf,
    /// The path of that program's copy, below the home folder there.
    pub(super) guest: String,
}

impl Link {
    pub fn new(
        state: &StateDir,
        tool: Tool,
        args: Vec<OsString>,
        explain: fn(Error) -> Error,
    ) -> Result<Self> {
        let program = state.guest_program()?;
        let digest = match program == tool.guest {
            true => sandboxer_guest::embedded::DIGEST.to_owned(),
            false => {
                blake3::hash(&fs::read(&program).context(|| format!("cannot read {program:?}"))?)
                    .to_hex()[..32]
                    .into()
            }
        };
        Ok(Self {
            tool,
            args,
            home: None,
            explain,
            program,
            guest: format!("{CACHE}/guest-{digest}"),
        })
    }

    /// A link to this machine, with a folder of the state directory for a home.
    pub fn here(state: &StateDir) -> Result<Self> {
        let home = state.make(crate::state::MACHINES)?;
        let shell = Tool::with_our_environment(state, "/bin/sh".into())?;
        Ok(Self { home: Some(home), ..Self::new(state, shell, Vec::new(), |error| error)? })
    }

    /// The guest that is copied there.
    pub fn program(&self) -> Result<Vec<u8>> {
        Ok(fs::read(&self.program)
            .context(|| format!("cannot read the guest {:?}", self.program))?)
    }

    /// The arguments that run `line`. It has no single quote, backslash or `!`, on which shells differ.
    fn args(&self, line: &str) -> Vec<OsString> {
        match &self.home {
            Some(home) => {
                vec!["-c".into(), format!("cd \"$0\" || exit; {line}").into(), home.into()]
            }
            None => [&self.args[..], &[format!("sh -c 'cd || exit; {line}'").into()]].concat(),
        }
    }

    /// A connection to a runner. The guest is copied there first if it is missing.
    pub(super) async fn runner(&self) -> Result<Transport> {
        let guest = &self.guest;
        let line = format!(
            "test -x {guest} && exec {guest} serve --stdio --runner; echo {ABSENT}$(uname -sm) >&2; exit 1"
        );
        let machine = match self.start_shim(&line, None).await {
            Ok((_, transport)) => return Ok(transport),
            Err(error) => match error.message().split_once(ABSENT) {
                Some((_, machine)) => machine.to_owned(),
                None => return Err(error),
            },
        };
        let action = || format!("cannot read the guest {:?}", self.program);
        let bytes = self.program()?;
        check_machine(&machine, &bytes)?;
        // A copy that was cut short must not pass for the guest.
        let copy = format!(
            "mkdir -p {CACHE} && cat >{guest}.$$ && test $(wc -c <{guest}.$$) -eq {} && chmod 755 {guest}.$$ \
             && exec mv -f {guest}.$$ {guest}; rm -f {guest}.$$; exit 1",
            bytes.len()
        );
        let send = || async {
            let subprocess = self
                .tool
                .subprocess(self.args(&copy))
                .stdin(File::open(&self.program).context(action)?);
            subprocess.cancellable().run().await
        };
        retry_login(send).await.map_err(self.explain)?;
        self.start_shim(&line, None).await.map(|(_, transport)| transport)
    }

    /// Starts a shim here for the remote one in `folder`. With a context, it listens in the sandbox's folder.
    pub(super) async fn relay(
        &self,
        folder: &str,
        context: Option<&SandboxContext>,
    ) -> Result<(ProcessStamp, Transport)> {
        self.start_shim(&format!("exec {} relay {folder}", self.guest), context).await
    }

    async fn start_shim(
        &self,
        line: &str,
        context: Option<&SandboxContext>,
    ) -> Result<(ProcessStamp, Transport)> {
        let plan = ShimPlan {
            attach: self.tool.argv(self.args(line)),
            halt: Vec::new(),
            reconnects: context.is_some(),
        };
        retry_login(|| launcher::start_shim(&self.tool, plan.clone(), context))
            .await
            .map_err(self.explain)
    }
}

/// Retries `connect` when sshd drops it, as it does while ten others have yet to log in (`MaxStartups`).
/// Nothing has run on such a connection.
async fn retry_login<T, F: Future<Output = Result<T>>>(connect: impl Fn() -> F) -> Result<T> {
    let was_dropped = |error: &Error| {
        let signs = ["kex_exchange_identification", "Connection closed by", "Connection reset by"];
        signs.iter().any(|sign| error.message().contains(sign))
    };
    for longest_pause in [250, 500, 1000, 2000, 4000, 4000, 4000] {
        match connect().await {
            Err(error) if was_dropped(&error) => {
                tokio::time::sleep(Duration::from_millis(crate::model::random()? % longest_pause))
                    .await;
            }
            connected => return connected,
        }
    }
    connect().await
}

/// Checks that the ELF file `program` can run on `machine`, which starts with what `uname -sm` says.
pub fn check_machine(machine: &str, program: &[u8]) -> Result<()> {
    let machine = machine.split(';').next().unwrap_or_default();
    // The header's `e_machine`.
    let built_for = match program.get(18..20) {
        Some([62, 0]) => "Linux x86_64",
        Some([183, 0]) => "Linux aarch64",
        _ => "no known machine",
    };
    if machine.trim() == built_for {
        return Ok(());
    }
    let message =
        format!("the remote machine is {machine}, and the guest was built for {built_for}");
    Err(Error::new(ErrorCode::Unsupported, message)
        .with_hint("it must run Linux; set SANDBOXER_GUEST to a guest that was built for it"))
}
