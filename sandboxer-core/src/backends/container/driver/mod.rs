//! An engine's command line, and the container that it makes for a sandbox.

pub mod address;
pub mod creation;
pub mod diagnosis;
pub mod engine;
pub mod handle;
pub mod images;
pub mod inspection;
pub mod lifecycle;
pub mod proxies;
pub mod recipe;
pub mod rollback;
pub mod trial;
pub mod volumes;
