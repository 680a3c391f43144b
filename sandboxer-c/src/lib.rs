//! The C interface. `include/sandboxer.h` is generated from this crate, and states its rules.
//!
//! The exports only convert. All pointer handling is in `pointer`, and all error handling in `guard`.

// Every export is named as C sees it, and its safety rules are those at the top of the header.
#![allow(unsafe_code, non_camel_case_types, missing_docs, clippy::missing_safety_doc)]

mod broker;
mod buffer;
mod cancel;
mod changes;
mod error;
mod exec;
mod files;
mod forward;
mod frames;
mod group;
mod guard;
mod images;
mod members;
mod options;
mod pointer;
mod process;
mod sandbox;
mod snapshots;

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_version() -> *const std::ffi::c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
