//! UEFI, for a machine that QEMU's own BIOS cannot boot.

use std::path::Path;

use serde_json::Value;

use super::qemu::{Machine, disk_name};
use crate::{Error, ErrorCode, Result};

/// In the sandbox's folder: the firmware's variables, such as what to boot.
const VARIABLES: &str = "efivars";

/// Where distributions describe their firmware, in QEMU's `firmware.json` format. The first by name is the best.
const DESCRIBE: &str =
    "cat /etc/qemu/firmware/*.json /usr/share/qemu/firmware/*.json 2>/dev/null; true";

/// Copies the variables that Packer left beside the image if they fit this firmware, and else its empty ones.
const COPY_VARIABLES: &str = r#"
    from=$2; [ "$(wc -c "$1.efivars" 2>/dev/null | cut -d' ' -f1)" != "$(wc -c <"$2")" ] || from=$1.efivars
    cat "$from" >"$3""#;

impl Machine<'_> {
    /// QEMU's arguments for the firmware that `image` needs.
    pub async fn choose_firmware(&self, image: &Path) -> Result<Vec<String>> {
        let architecture = self.architecture().await?;
        let boots =
            |arg: &String| ["-kernel", "-bios"].contains(&arg.as_str()) || arg.contains("pflash");
        if self.settings.qemu_args.iter().any(boots)
            || architecture == "x86_64" && !self.is_for_uefi_alone().await?
        {
            return Ok(Vec::new());
        }
        let described = self.runner.script(DESCRIBE, [""; 0]).await?;
        let mut all = serde_json::Deserializer::from_str(&described)
            .into_iter::<Value>()
            .map_while(Result::ok);
        let Some(firmware) = all.find(|firmware| is_plain_uefi(firmware, &architecture)) else {
            let message = "the image needs UEFI firmware, and the machine's host has none";
            return Err(Error::new(ErrorCode::BackendUnavailable, message).with_hint(
                "install it there: the package is `ovmf`, `qemu-efi-aarch64` or `edk2-*`",
            ));
        };
        let field =
            |file: &str, key: &str| firmware["mapping"][file][key].as_str().unwrap_or_default();
        let empty = Path::new(field("nvram-template", "filename"));
        self.runner
            .script(COPY_VARIABLES, [image, empty, &self.remote.dir.join(VARIABLES)])
            .await?;
        let code = field("executable", "filename").replace(',', ",,");
        Ok(vec![
            "-drive".into(),
            format!(
                "if=pflash,unit=0,readonly=on,format={},file={code}",
                field("executable", "format")
            ),
            "-drive".into(),
            format!(
                "if=pflash,unit=1,format={},file={VARIABLES}",
                field("nvram-template", "format")
            ),
        ])
    }

    /// Whether the first disk has a GUID partition table, and no code that a BIOS could start.
    async fn is_for_uefi_alone(&self) -> Result<bool> {
        let copy = r#"cd "$1" && qemu-img dd -f qcow2 bs=512 count=2 if="$2" of=sectors"#;
        self.runner.script(copy, [&self.remote.dir, Path::new(&disk_name(0))]).await?;
        let sectors =
            self.runner.read(&self.remote.dir.join("sectors"), 1024).await?.unwrap_or_default();
        // Parted puts a stub there, which is shorter than any boot loader.
        Ok(sectors.get(512..520) == Some(b"EFI PART")
            && sectors[128..440].iter().all(|byte| *byte == 0))
    }
}

/// Secure Boot would refuse an image that is not signed.
fn is_plain_uefi(firmware: &Value, architecture: &str) -> bool {
    let list = |key: &str| firmware[key].as_array().into_iter().flatten();
    let is_for_us = |target: &Value| {
        let machine = if architecture == "x86_64" { "pc-q35" } else { "virt" };
        target["architecture"] == architecture && target["machines"].to_string().contains(machine)
    };
    list("interface-types").any(|it| it == "uefi")
        && list("targets").any(is_for_us)
        && list("features").all(|it| it != "secure-boot" && it != "requires-smm")
        && firmware["mapping"].get("nvram-template").is_some()
}
