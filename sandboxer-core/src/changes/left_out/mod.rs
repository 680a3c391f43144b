//! What a diff leaves out. [`walk`] decides that for each path, by the rules in [`gitignore`], and
//! [`ignored`] finds the ignored files that count all the same.

pub mod gitignore;
pub mod ignored;
pub mod pattern;
pub mod walk;
