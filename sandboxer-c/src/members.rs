use std::ffi::c_int;

use sandboxer_core::embed::WithOptions;

use crate::buffer::sandboxer_buffer;
use crate::error::sandboxer_error;
use crate::guard::{block_on, guard, offer, produce};
use crate::options;
use crate::pointer::Text;
use crate::sandbox::{inner, sandboxer_sandbox};

/// Makes a member a driver. Options: "sudo". `granted` may be NULL; it is JSON, with "name", "sudo" and
/// "user".
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_grant(
    sandbox: Option<&sandboxer_sandbox>,
    member: Text,
    options: Text,
    granted: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    offer(granted, error, || {
        let grant = inner(sandbox)?.grant(member.utf8("member")?);
        sandboxer_buffer::json(block_on(grant.with_options(options::parse(&options)?))?)
    })
}

/// Takes a grant back, and ends what that member started.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_revoke(
    sandbox: Option<&sandboxer_sandbox>,
    member: Text,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    guard(error, || block_on(inner(sandbox)?.revoke(member.utf8("member")?)))
}

/// Gives the drivers, as a JSON list. The owner is not among them.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_members(
    sandbox: Option<&sandboxer_sandbox>,
    members: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(members, error, || sandboxer_buffer::json(block_on(inner(sandbox)?.members())?))
}

/// Gives a handle whose requests are that member's, and are "not_granted" unless they are a driver.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_as_member(
    sandbox: Option<&sandboxer_sandbox>,
    member: Text,
    theirs: Option<&mut *mut sandboxer_sandbox>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(theirs, error, || inner(sandbox)?.as_member(member.utf8("member")?).map(Into::into))
}
