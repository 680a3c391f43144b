//! Plain values: errors, ids, units, statuses, results and the options of requests.

mod capability;
mod capture;
mod error;
mod id;
mod identity;
mod limits;
pub mod lossy;
mod member;
mod network;
pub mod options;
mod progress;
mod result;
mod status;
pub mod units;
pub mod value;
mod words;
mod xdg;

pub use capability::Capability;
pub use error::{Error, ErrorCode, Result};
pub(crate) use error::{printable, unsupported};
pub use id::SandboxId;
pub(crate) use id::{is_random, random};
pub use identity::Identity;
pub use limits::{Limit, Limits};
pub(crate) use limits::{REMOTE_PIDS, default_pids};
pub use member::Member;
pub use network::NetworkMode;
pub(crate) use progress::Listener;
pub use progress::Progress;
pub(crate) use result::Output;
pub use result::{ExecResult, Outcome, OutputStream};
pub use status::{
    Enforced, Execution, ExecutionMode, Ids, Reachability, ReachabilityReport, State, Status,
    build_reachability_report,
};
pub(crate) use units::{MAX_DURATION, format_duration, format_size};
pub use units::{parse_duration, parse_size};
pub(crate) use words::{parse_word, words};
pub use xdg::at_home;
pub(crate) use xdg::xdg_dir;
#[cfg(feature = "embed")]
pub use {capture::text as output_text, result::failure};
