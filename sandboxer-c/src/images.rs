use std::ffi::c_int;

use sandboxer_core::embed::WithOptions;

use crate::broker::{self, sandboxer_broker};
use crate::buffer::sandboxer_buffer;
use crate::cancel::{sandboxer_cancel, until};
use crate::error::sandboxer_error;
use crate::guard::{block_on, guard, offer, produce};
use crate::options::{self, Nothing};
use crate::pointer::Text;
use crate::sandbox::{inner, sandboxer_sandbox};

/// Gives every image that the namespace backend has, oldest first, as a JSON list. Each has "digest",
/// "names", "size", "added_at" and "omits". It has no options.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_broker_images(
    broker: Option<&sandboxer_broker>,
    options: Text,
    images: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(images, error, || {
        let Nothing {} = options::parse(&options)?;
        sandboxer_buffer::json(block_on(broker::inner(broker)?.images())?)
    })
}

/// Fetches an image from its registry. Options: "max_bytes". `cancel` and `image` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_broker_pull_image(
    broker: Option<&sandboxer_broker>,
    name: Text,
    options: Text,
    cancel: Option<&sandboxer_cancel>,
    image: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    offer(image, error, || {
        let pull = broker::inner(broker)?.pull_image(name.utf8("name")?);
        sandboxer_buffer::json(until(cancel, pull.with_options(options::parse(&options)?))?)
    })
}

/// Builds the image of the Dockerfile in the folder `context`. Options: "dockerfile", "target", "args", "name",
/// "network", "no_cache", "with_secrets". `cancel` and `image` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_broker_build_image(
    broker: Option<&sandboxer_broker>,
    context: Text,
    options: Text,
    cancel: Option<&sandboxer_cancel>,
    image: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    offer(image, error, || {
        let build = broker::inner(broker)?.build_image(context.bytes("context")?);
        sandboxer_buffer::json(until(cancel, build.with_options(options::parse(&options)?))?)
    })
}

/// Adds the image in an OCI layout or its tar, a file from `docker save`, or the tar of a root filesystem.
/// Options: "name", "max_bytes". `cancel` and `image` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_broker_import_image(
    broker: Option<&sandboxer_broker>,
    path: Text,
    options: Text,
    cancel: Option<&sandboxer_cancel>,
    image: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    offer(image, error, || {
        let import = broker::inner(broker)?.import_image(path.bytes("path")?);
        sandboxer_buffer::json(until(cancel, import.with_options(options::parse(&options)?))?)
    })
}

/// Writes an image to a file that `docker load` takes, whole or not at all. The image's "withheld" names the
/// committed credentials that were left out. Options: "with_secrets". `cancel` and `image` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_broker_export_image(
    broker: Option<&sandboxer_broker>,
    name: Text,
    path: Text,
    options: Text,
    cancel: Option<&sandboxer_cancel>,
    image: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    offer(image, error, || {
        let export = broker::inner(broker)?.export_image(name.utf8("name")?, path.bytes("path")?);
        sandboxer_buffer::json(until(cancel, export.with_options(options::parse(&options)?))?)
    })
}

/// Deletes an image by name or digest. Sandboxes and snapshots that rest on it are not affected.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_broker_delete_image(
    broker: Option<&sandboxer_broker>,
    name: Text,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    guard(error, || block_on(broker::inner(broker)?.delete_image(name.utf8("name")?)))
}

/// Removes the images that have no name and that nothing rests on. Options: "dry_run". `images` may be NULL;
/// it is a JSON list of those.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_broker_prune_images(
    broker: Option<&sandboxer_broker>,
    options: Text,
    images: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    offer(images, error, || {
        let prune = broker::inner(broker)?.prune_images().with_options(options::parse(&options)?);
        sandboxer_buffer::json(block_on(prune)?)
    })
}

/// Saves the whole filesystem of a sandbox that runs an image on namespace, as an image with this name. It has
/// no options. `cancel` and `image` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_commit(
    sandbox: Option<&sandboxer_sandbox>,
    name: Text,
    options: Text,
    cancel: Option<&sandboxer_cancel>,
    image: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    offer(image, error, || {
        let Nothing {} = options::parse(&options)?;
        sandboxer_buffer::json(until(cancel, inner(sandbox)?.commit(name.utf8("name")?))?)
    })
}
