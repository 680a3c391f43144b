//! Filling a workspace from its source, and moving trees in and out.

mod advice;
pub(crate) mod bound;
mod context;
mod copied;
mod copy_report;
mod credentials;
pub(crate) mod git;
mod link;
mod pipeline;
mod screen;
mod selection;
mod transfer;

pub(crate) use advice::{View, advise, foreign_git_dir, git_dir};
pub(crate) use context::ContextFilter;
pub(crate) use copied::ForGit;
pub(crate) use copy_report::LeftOut;
pub(crate) use credentials::is_credential;
pub(crate) use git::config::values as git_config_values;
pub(crate) use git::index as git_index;
pub(crate) use git::repositories::read_start;
pub(crate) use git::secrets::GitFile;
pub(crate) use link::LoneLink;
pub(crate) use selection::{Selection, resolve, resolve_within};
pub(crate) use transfer::{MAX_ENTRIES, bounded, copy, observer, relayed, upload};
