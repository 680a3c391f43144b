//! Filling a workspace from its source, and moving trees in and out.

mod advice;
mod source;
mod transfer;

pub(crate) use advice::{View, advise};
pub(crate) use source::{Selection, excludes, resolve};
pub(crate) use transfer::{blocking, copy, download, upload};
