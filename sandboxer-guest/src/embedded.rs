//! The guest as a static executable for the target of this build.

/// The executable.
pub static PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guest"));

/// Tells this build of the guest from others.
pub const DIGEST: &str = env!("SANDBOXER_GUEST_DIGEST");
