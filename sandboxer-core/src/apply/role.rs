//! Handing a plan to one of the roles of [`sandboxer_guest::plan::apply`].

use std::fs::File;
use std::io::Write;
use std::time::Duration;

use sandboxer_guest::error::{Context, Fault};
use sandboxer_guest::tree::bundle;
use serde::Serialize;

use crate::host::Tool;
use crate::state::StateDir;
use crate::{Error, ErrorCode, Result};

const LIMIT: Duration = Duration::from_secs(24 * 3600);

/// Runs the guest program as `role` on `plan`. The inner error is the role's answer; after the outer
/// one, the role may have done a part of its work.
pub(crate) async fn run_role(
    state: &StateDir,
    role: &str,
    plan: &impl Serialize,
    stdin: Option<File>,
) -> Result<Result<()>> {
    let action = || format!("cannot write the plan of the {role}");
    let plan = bundle::encode(plan).context(action)?;
    let written = state.in_scratch(|folder| {
        let mut file =
            tempfile::Builder::new().prefix(".plan-").tempfile_in(folder).context(action)?;
        file.write_all(&plan).context(action)?;
        Ok(file.into_temp_path())
    });
    let (guest, plan) = match state.guest().and_then(|guest| Ok((guest, written?))) {
        Ok(ready) => ready,
        Err(error) => return Ok(Err(error)),
    };
    let tool = Tool { program: guest.clone(), guest, env: Vec::new() };
    let mut subprocess = tool.subprocess([role.as_ref(), plan.as_os_str()]).limit(LIMIT);
    if let Some(file) = stdin {
        subprocess = subprocess.stdin(file);
    }
    let answer = match subprocess.run().await {
        // It has not started.
        Err(error) if error.code() == ErrorCode::ResourceExhausted => return Ok(Err(error)),
        answer => answer.map_err(|error| {
            error.reword(ErrorCode::Io, |cause| format!("the {role} was cut short: {cause}"))
        })?,
    };
    let Some((kind, message)) = answer.split_once('\n') else { return Ok(Ok(())) };
    let kind = serde_json::from_value(kind.into());
    let kind = kind.map_err(|_| Error::new(ErrorCode::Internal, &answer))?;
    Ok(Err(Fault::new(kind, message).into()))
}
