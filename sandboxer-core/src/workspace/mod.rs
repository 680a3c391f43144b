//! Filling a workspace from its source, and moving trees in and out.

mod advice;
pub(crate) mod bound;
mod credentials;
mod git_config;
pub(crate) mod git_index;
mod git_secrets;
mod left_out;
mod repositories;
mod screen;
mod source;
mod transfer;

pub(crate) use advice::{View, advise, foreign_git_dir, git_dir};
pub(crate) use credentials::is_credential;
pub(crate) use git_config::values as git_config_values;
pub(crate) use git_secrets::GitFile;
pub(crate) use left_out::LeftOut;
pub(crate) use source::{Selection, resolve, resolve_within};
pub(crate) use transfer::{MAX_ENTRIES, bounded, copy, observer, relayed, upload};
