//! A throwaway machine: a disk over the image, and QEMU for as long as a supervisor lives.

use std::ffi::OsString;
use std::time::Duration;

use sandboxer_guest::plan::launch::ShimPlan;
use sandboxer_guest::plan::remote::{COMPANION_LOG, Supervisor};
use serde::{Deserialize, Serialize};

use crate::backend::kit::remote::{RemoteDir, Runner, SHORT};
use crate::backend::kit::vm::{self, started};
use crate::backend::{SandboxContext, Started};
use crate::backends::packer::plan::Settings;
use crate::model::printable;
use crate::profile::{Limits, NetworkMode};
use crate::{Error, ErrorCode, Progress, Result};

const DEFAULT_MEMORY: u64 = 2 << 30;
const MAX_LOG: u64 = 1 << 20;

/// The folder that cloud-init sees as a disk.
pub const SEED: &str = "seed";

#[derive(Default, Serialize, Deserialize)]
pub struct Facts {
    /// The account that is logged in to.
    pub login: String,
    /// Where a throwaway machine's SSH is, on the loopback of its host.
    pub port: u16,
    /// How many disks it has besides the first.
    #[serde(default)]
    pub more_disks: usize,
    /// QEMU's arguments for its firmware.
    #[serde(default)]
    pub firmware: Vec<String>,
}

pub struct Machine<'a> {
    pub context: &'a SandboxContext,
    pub settings: Settings,
    pub runner: Runner,
    pub remote: RemoteDir<Facts>,
}

/// In the sandbox's folder.
pub fn disk_name(number: usize) -> String {
    if number == 0 { "disk.qcow2".into() } else { format!("disk-{number}.qcow2") }
}

/// The emulator for the host's own architecture.
pub async fn program(runner: &Runner) -> Result<String> {
    // The second is where RHEL and its kin have it.
    let find = "command -v qemu-img >/dev/null && \
        { command -v qemu-system-$(uname -m) || command -v /usr/libexec/qemu-kvm; } || true";
    let found = runner.script(find, [""; 0]).await?;
    Some(found.trim().to_owned()).filter(|path| !path.is_empty()).ok_or_else(|| {
        Error::new(ErrorCode::BackendUnavailable, "QEMU is not installed on the machine's host")
            .with_hint("install its system emulator and `qemu-img` there")
    })
}

impl Machine<'_> {
    /// Makes the disks and the keys.
    pub async fn make(&mut self) -> Result<()> {
        program(&self.runner).await?;
        let image = self.make_disks().await?;
        self.remote.facts.firmware = self.choose_firmware(&image).await?;
        self.make_keys().await
    }

    pub async fn start(&mut self) -> Result<Started> {
        let plan = self.boot(self.context.network() == NetworkMode::Open).await?;
        let shim = self.remote.start(self.context, &self.runner, &plan).await?;
        let limits = self.context.profile().limits.clone();
        Ok(started(shim, self.remote.facts.login.clone(), self.context.network(), limits))
    }

    /// Boots the machine and installs the guest. Gives the plan of a shim that starts that guest.
    pub async fn boot(&mut self, is_open: bool) -> Result<ShimPlan> {
        self.context.listener.tell(Progress::Engine { step: "booting the machine" });
        // QEMU takes a free port, and its monitor says which.
        self.runner
            .write(&self.remote.dir.join("monitor"), b"info usernet\n".into(), 0o600)
            .await?;
        let start = ["sh", "-c", r#"exec "$@" -monitor stdio <monitor >&2"#, "sh"].map(Into::into);
        let companion = [&start[..], &self.command(is_open).await?].concat();
        // The work in the machine outlasts it only if it has reached the disk.
        let halt = vm::argv("sync");
        let deadline = self.settings.boot_timeout + 2 * SHORT;
        self.remote.supervise(&self.runner, &Supervisor { companion, halt, deadline }).await?;

        self.remote.facts.port = self.port().await?;
        self.remote.note(self.context)?;
        self.log_in().await?;
        vm::install(&self.runner, &self.remote.dir).await
    }

    async fn command(&self, is_open: bool) -> Result<Vec<OsString>> {
        let Facts { more_disks, firmware, .. } = &self.remote.facts;
        let drive = |number| format!("-drive file={},format=qcow2,if=virtio ", disk_name(number));
        let Limits { memory, cpus, .. } = self.context.profile().limits;
        let seed = format!("-drive if=virtio,driver=vvfat,dir={},label=cidata,read-only=on", SEED);
        let words = [
            "-nodefaults -no-user-config -display none -serial null -no-reboot -pidfile qemu.pid",
            "-sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny",
            match (self.architecture().await?.as_str(), firmware.is_empty()) {
                ("aarch64", _) => "-machine virt,gic-version=max",
                // Some distributions build their UEFI for this chipset alone.
                (_, false) => "-machine q35",
                (_, true) => "",
            },
            if self.settings.emulate { "" } else { "-accel kvm" },
            // With a thread for each emulated processor, kernels have locked up.
            "-accel tcg,thread=single -cpu max -device virtio-rng-pci",
            &format!("-smp {} -m {}M", cpus.unwrap_or(1.0), memory.unwrap_or(DEFAULT_MEMORY) >> 20),
            &(0..=*more_disks).map(drive).collect::<String>(),
            if self.settings.identity_file.is_some() { "" } else { &seed },
            "-device virtio-net-pci,netdev=net,romfile= -netdev",
            &format!(
                "user,id=net,restrict={},hostfwd=tcp:127.0.0.1:0-:22",
                if is_open { "off" } else { "on" }
            ),
        ];
        let words = words.iter().flat_map(|words| words.split_whitespace());
        let extra = firmware.iter().chain(&self.settings.qemu_args).map(String::as_str);
        let program = program(&self.runner).await?;
        Ok([program.as_str()].into_iter().chain(words).chain(extra).map(Into::into).collect())
    }

    pub async fn architecture(&self) -> Result<String> {
        Ok(self.runner.run(["uname", "-m"]).await?.trim().into())
    }

    async fn log(&self) -> Result<String> {
        let log = self.runner.read(&self.remote.dir.join(COMPANION_LOG), MAX_LOG).await?;
        Ok(String::from_utf8_lossy(&log.unwrap_or_default()).into())
    }

    async fn port(&self) -> Result<u16> {
        for _ in 0..600 {
            let is_running = self.remote.has_supervisor(&self.runner).await?;
            let log = self.log().await?;
            let line = log
                .split_inclusive('\n')
                .find(|line| line.contains("HOST_FORWARD") && line.ends_with('\n'));
            match line.and_then(|line| line.split_whitespace().nth(3)?.parse().ok()) {
                Some(port) => return Ok(port),
                None if is_running => tokio::time::sleep(Duration::from_millis(100)).await,
                None => break,
            }
        }
        Err(Error::new(
            ErrorCode::BackendFailed,
            format!("QEMU did not start{}", self.last_output().await),
        ))
    }

    /// Nothing, or a colon and QEMU's last complaint.
    pub async fn last_output(&self) -> String {
        let log = self.log().await.unwrap_or_default();
        let is_complaint = |line: &&str| {
            let Some((_, said)) = line.split_once("qemu-system").or(line.split_once("qemu-kvm:"))
            else {
                return false;
            };
            !said.to_lowercase().contains("kvm") && !said.contains("falling back")
        };
        log.lines()
            .rfind(is_complaint)
            .map(|line| format!(": {}", printable(line)))
            .unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::{Facts, RemoteDir};

    #[test]
    fn a_note_with_no_disks_or_firmware_opens() {
        let note = r#"{"dir": "/stored", "facts": {"login": "ada", "port": 2222}}"#;
        let Facts { login, port, more_disks, firmware } =
            serde_json::from_str::<RemoteDir<Facts>>(note).unwrap().facts;
        assert_eq!((login.as_str(), port, more_disks, firmware.len()), ("ada", 2222, 0, 0));
    }
}
