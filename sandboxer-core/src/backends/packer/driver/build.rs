//! Building an image with Packer on the machine's host, once for each set of inputs.

use std::path::{Path, PathBuf};

use sandboxer_guest::error::Context;

use super::qemu::Machine;
use crate::backends::packer::NAME;
use crate::task::blocking;
use crate::workspace::Selection;
use crate::{Error, ErrorCode, Progress, Result};

/// Below the home folder of the machine's host.
const IMAGES: &str = ".cache/sandboxer/images";

/// Runs in the folder of the inputs, with the image's path, the template's name and the variables' file.
/// Of creates that start together, one builds and the others wait. An image appears whole or not at all.
const BUILD: &str = r#"
    set -e; mkdir -p "${1%/*}"; exec 9>"$1.lock"; flock 9
    [ ! -e "$1" ] || exit 0
    export CHECKPOINT_DISABLE=1 PACKER_CACHE_DIR="${PACKER_CACHE_DIR:-${1%/*}/downloads}"
    packer build -machine-readable -var-file="$3" "./$2" >../packer.log 2>&1 || {
        grep ',ui,error,' ../packer.log | cut -d, -f5- | sed 's/%!(PACKER_COMMA)/,/g; s/\\n/ /g' | grep . >&2 || cat ../packer.log >&2
        exit 1
    }
    sed -n 's/^[^,]*,[^,]*,artifact,0,file,[0-9]*,//p' ../packer.log >../artifacts
    number=0; rm -f "$1".disk-*
    while read -r file; do
        case $file in
            *efivars*) kept=$1.efivars ;;
            *) if [ $number = 0 ]; then kept=$1.new; else kept=$1.disk-$number; fi; number=$((number + 1)) ;;
        esac
        mv "$file" "$kept"; chmod a-w "$kept"
    done <../artifacts
    [ $number != 0 ] || { echo the template made no disk image >&2; exit 1; }
    mv "$1.new" "$1"
"#;

impl Machine<'_> {
    /// The disks of a template's image. The first is the one that boots.
    pub async fn build(&self, template: &Path) -> Result<Vec<PathBuf>> {
        let image = self.build_image(template).await?;
        let count = r#"for disk in "$1".disk-*; do [ ! -e "$disk" ] || echo; done"#;
        let others = 1..=self.runner.script(count, [&image]).await?.lines().count();
        let others = others.map(|number| image.with_extension(format!("disk-{number}")));
        Ok([image.clone()].into_iter().chain(others).collect())
    }

    /// Builds it anew if the variables or any file in the template's folder have changed.
    async fn build_image(&self, template: &Path) -> Result<PathBuf> {
        let (Some(folder), Some(name), true) =
            (template.parent(), template.file_name(), template.is_file())
        else {
            let cause = format!("there is no file {template:?}");
            return Err(self.context.profile().mistake(&format!("{NAME}.template"), cause));
        };
        let variables = serde_json::json!(self.settings.variables).to_string();
        let mut hasher = blake3::Hasher::new();
        // What is kept of a build is an input too.
        hasher.update(BUILD.as_bytes());
        hasher.update(variables.as_bytes()).update(name.as_encoded_bytes());
        let inputs = folder.to_owned();
        let digest = blocking(move |_| {
            digest(&inputs, &mut hasher).context(|| format!("cannot read all of {inputs:?}"))?;
            Ok(hasher.finalize().to_hex())
        });
        let image = self.runner.home().join(IMAGES).join(&digest.await?[..32]);
        let find = r#"if [ -e "$1" ]; then echo built; elif command -v packer >/dev/null; then echo able; fi"#;
        match self.runner.script(find, [&image]).await?.trim() {
            "built" => return Ok(image),
            "able" => self.context.listener.tell(Progress::Engine { step: "building the image" }),
            _ => {
                return Err(Error::new(
                    ErrorCode::BackendUnavailable,
                    "Packer is not installed on the machine's host",
                )
                .with_hint("install it there with its qemu plugin, or give a ready `image`"));
            }
        }

        let copy = self.remote.dir.join("template");
        let values = self.remote.dir.join("variables.json");
        self.runner
            .upload(Selection::new(folder, self.context.state_dir().path()), &copy, self.context)
            .await?;
        self.runner.write(&values, variables.into(), 0o600).await?;
        let argv = [
            "sh".as_ref(),
            "-c".as_ref(),
            BUILD.as_ref(),
            "sh".as_ref(),
            image.as_os_str(),
            name,
            values.as_ref(),
        ];
        let built = self
            .runner
            .run_in(&copy, argv.map(Into::into).into(), None, self.settings.build_timeout)
            .await;
        built.map(|_| image).map_err(|error| error.because("Packer could not build the image"))
    }
}

fn digest(path: &Path, hasher: &mut blake3::Hasher) -> std::io::Result<()> {
    use std::os::unix::fs::MetadataExt;
    let metadata = path.symlink_metadata()?;
    hasher.update(&(metadata.mode() & 0o170100).to_le_bytes());
    if metadata.is_dir() {
        let mut entries = path.read_dir()?.collect::<Result<Vec<_>, _>>()?;
        entries.sort_by_key(|entry| entry.file_name());
        for entry in entries.iter().filter(|entry| entry.file_name() != ".git") {
            digest(
                &entry.path(),
                hasher.update(entry.file_name().as_encoded_bytes()).update(&[0]),
            )?;
        }
    } else if metadata.is_symlink() {
        hasher.update(path.read_link()?.as_os_str().as_encoded_bytes());
    } else if metadata.is_file() {
        hasher.update(&metadata.len().to_le_bytes()).update_reader(std::fs::File::open(path)?)?;
    }
    hasher.update(&[0]);
    Ok(())
}
