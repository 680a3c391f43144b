//! `images` and `commit`.

use std::path::PathBuf;

use clap::{Args, Subcommand, ValueHint};
use indicatif::HumanBytes;
use sandboxer_core::embed::WithOptions;
use sandboxer_core::options::{BuildImageOptions, ImportImageOptions, PullImageOptions};
use sandboxer_core::profile::NetworkMode;
use sandboxer_core::{Image, Result};
use serde_json::json;

use super::Context;
use super::target::Target;
use super::values::{assignments, size};
use crate::terminal::{output, table};

/// How much of a digest a table shows: `sha256:` and 12 digits, which are enough to name it.
const SHORT_DIGEST: usize = 19;

#[derive(Subcommand)]
pub enum Verb {
    /// List, pull, build, import, export, delete and prune the images that run with no engine
    Images {
        #[command(subcommand)]
        verb: Option<ImagesVerb>,
    },
    /// Save a sandbox's whole filesystem as an image
    Commit {
        #[command(flatten)]
        target: Target,
        /// A name for the image, such as my-task:1
        name: String,
    },
}

#[derive(Subcommand)]
pub enum ImagesVerb {
    /// List them, oldest first
    List,
    /// Fetch one from its registry
    Pull {
        /// Its name, such as python:3.12-slim
        name: String,
        /// Give up if it expands to more than this [default: 64GiB]
        #[arg(long, value_name = "SIZE", value_parser = size)]
        max_bytes: Option<u64>,
    },
    /// Add the one in a file
    Import {
        /// An OCI layout or its tar, a file from `docker save`, or the tar of a root filesystem
        file: PathBuf,
        /// A name for it [default: the one in the file]
        #[arg(long)]
        name: Option<String>,
        /// Give up if it expands to more than this [default: 64GiB]
        #[arg(long, value_name = "SIZE", value_parser = size)]
        max_bytes: Option<u64>,
    },
    /// Build one from a Dockerfile
    Build(BuildArgs),
    /// Write one to a file that `docker load` takes
    Export {
        /// Its name or its digest
        name: String,
        /// The file to write
        file: PathBuf,
        /// Also export the files of credentials that were committed
        #[arg(long)]
        with_secrets: bool,
    },
    /// Delete one; sandboxes and snapshots that rest on it go on working
    Delete {
        /// One of its names, or its digest for all of them
        name: String,
    },
    /// Remove those that have no name and that nothing rests on, and the cache of builds
    Prune {
        /// Only say what would be removed
        #[arg(long)]
        dry_run: bool,
    },
}

#[derive(Args)]
pub struct BuildArgs {
    /// The folder that COPY reads
    #[arg(value_name = "DIR", value_hint = ValueHint::DirPath)]
    context: PathBuf,
    /// A name for the image, such as my-task:1
    #[arg(short, long, value_name = "NAME")]
    tag: Option<String>,
    /// The Dockerfile [default: DIR/Dockerfile]
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// The stage to build [default: the last]
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// The value of an ARG; a NAME alone takes its value from this environment
    #[arg(long, value_name = "NAME[=VALUE]")]
    build_arg: Vec<String>,
    /// What RUN reaches: none, allowlist, internet or open [default: internet]
    #[arg(long, value_name = "MODE")]
    network: Option<NetworkMode>,
    /// Make each step anew
    #[arg(long)]
    no_cache: bool,
    /// Let the Dockerfile copy the credentials in DIR
    #[arg(long)]
    with_secrets: bool,
}

async fn build(cx: &Context, args: BuildArgs) -> Result<u8> {
    let build = cx.broker.build_image(args.context).with_options(BuildImageOptions {
        // As in Docker, it starts at the working directory.
        dockerfile: args.file.map(|path| std::path::absolute(&path).unwrap_or(path)),
        target: args.target,
        args: Some(assignments(&args.build_arg)),
        name: args.tag,
        network: args.network,
        no_cache: args.no_cache,
        with_secrets: args.with_secrets,
    });
    let show = |image: Image| {
        output::withheld(&image.withheld, "--with-secrets lets the Dockerfile copy them");
        show_new(cx, &image)
    };
    super::long(|meter| build.on_progress(meter.listener()), show).await
}

impl Verb {
    /// Returns the exit code.
    pub async fn run(self, cx: &Context) -> Result<u8> {
        match self {
            Self::Images { verb } => manage(cx, verb.unwrap_or(ImagesVerb::List)).await,
            Self::Commit { target, name } => {
                let sandbox = cx.attach(target)?;
                super::long(|_| sandbox.commit(name), |image| show_new(cx, &image)).await
            }
        }
    }
}

async fn manage(cx: &Context, verb: ImagesVerb) -> Result<u8> {
    let Context { broker, output } = cx;
    match verb {
        ImagesVerb::List => {
            let images = broker.images().await?;
            output.show(&images, || listing(&images)).map(|()| 0)
        }
        ImagesVerb::Pull { name, max_bytes } => {
            let pull = broker.pull_image(name).with_options(PullImageOptions { max_bytes });
            super::long(|meter| pull.on_progress(meter.listener()), |image| show_new(cx, &image))
                .await
        }
        ImagesVerb::Import { file, name, max_bytes } => {
            let import =
                broker.import_image(file).with_options(ImportImageOptions { name, max_bytes });
            super::long(|meter| import.on_progress(meter.listener()), |image| show_new(cx, &image))
                .await
        }
        ImagesVerb::Build(args) => build(cx, args).await,
        ImagesVerb::Export { name, file, with_secrets } => {
            let show = |image: Image| {
                output::withheld(&image.withheld, "--with-secrets exports them");
                output.show(&image, || format!("exported {name} to {file:?}\n"))
            };
            super::long(|_| broker.export_image(&name, &file).with_secrets(with_secrets), show)
                .await
        }
        ImagesVerb::Delete { name } => {
            broker.delete_image(&name).await?;
            output.show(&json!({ "deleted": name }), || format!("deleted {name}\n")).map(|()| 0)
        }
        ImagesVerb::Prune { dry_run } => {
            let images = broker.prune_images().dry_run(dry_run).await?;
            let for_people = || match (&images[..], dry_run) {
                ([], _) => "every image has a name or is in use\n".into(),
                (_, true) => format!("would remove:\n{}", listing(&images)),
                (_, false) => format!("removed:\n{}", listing(&images)),
            };
            output.show(&images, for_people).map(|()| 0)
        }
    }
}

fn show_new(cx: &Context, image: &Image) -> Result<()> {
    if !image.omits.is_empty() {
        output::warn(format_args!(
            "the image omits {:?}, or their extended attributes",
            image.omits
        ));
    }
    cx.output.show_record(image)
}

fn listing(images: &[Image]) -> String {
    let row = |image: &Image| {
        [
            if image.names.is_empty() { "(none)".into() } else { image.names.join(", ") },
            image.digest.chars().take(SHORT_DIGEST).collect(),
            HumanBytes(image.size).to_string(),
            format!("{:.0}", image.added_at),
        ]
    };
    table::rows(["NAME", "DIGEST", "SIZE", "ADDED"], images.iter().map(row))
}
