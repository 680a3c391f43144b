use std::ffi::c_int;

use sandboxer_core::Forward;
use sandboxer_core::embed::WithOptions;

use crate::error::sandboxer_error;
use crate::guard::{block_on, guard, produce};
use crate::options;
use crate::pointer::Text;
use crate::sandbox::{inner, sandboxer_sandbox};

/// A port on the host's 127.0.0.1 that leads to one inside.
pub struct sandboxer_port_forward(Forward);

/// Shows a port of the sandbox's loopback on the host's, until `forward` is freed or the sandbox ends.
/// Options: "host_port", by default a free one; "shared", to let other users of the host connect.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_forward(
    sandbox: Option<&sandboxer_sandbox>,
    port: u16,
    options: Text,
    forward: Option<&mut *mut sandboxer_port_forward>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(forward, error, || {
        let open = inner(sandbox)?.forward(port).with_options(options::parse(&options)?);
        block_on(open).map(sandboxer_port_forward)
    })
}

/// The port on the host. 0 if `forward` is NULL.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_port_forward_host_port(
    forward: Option<&sandboxer_port_forward>,
) -> u16 {
    forward.map_or(0, |forward| forward.0.host_port())
}

/// Stops listening, and cuts its connections.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_port_forward_free(forward: Option<Box<sandboxer_port_forward>>) {
    guard(None, || {
        if let Some(forward) = forward {
            forward.0.close();
        }
        Ok(())
    });
}
