//! A throwaway machine: a disk over the image, and QEMU for as long as a supervisor lives.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use sandboxer_guest::plan::launch::ShimPlan;
use sandboxer_guest::plan::remote::{COMPANION_LOG, Supervisor};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::login;
use crate::backend::kit::remote::{RemoteDir, Runner, SHORT};
use crate::backend::kit::vm::started;
use crate::backend::{SandboxContext, Started};
use crate::backends::packer::plan::Settings;
use crate::model::{printable, unsupported};
use crate::profile::{Limits, NetworkMode};
use crate::{Error, ErrorCode, Progress, Result};

const DISK: &str = "disk.qcow2";
const DEFAULT_MEMORY: u64 = 2 << 30;
const MAX_LOG: u64 = 1 << 20;

#[derive(Default, Serialize, Deserialize)]
pub struct Facts {
    /// The account that is logged in to.
    pub login: String,
    /// Where a throwaway machine's SSH is, on the loopback of its host.
    pub port: u16,
}

pub struct Machine<'a> {
    pub context: &'a SandboxContext,
    pub settings: Settings,
    pub runner: Runner,
    pub remote: RemoteDir<Facts>,
}

/// The emulator for the host's own architecture.
pub async fn program(runner: &Runner) -> Result<String> {
    let find = "command -v qemu-img >/dev/null && command -v qemu-system-$(uname -m) || true";
    let found = runner.script(find, [""; 0]).await?;
    Some(found.trim().to_owned()).filter(|path| !path.is_empty()).ok_or_else(|| {
        Error::new(ErrorCode::BackendUnavailable, "QEMU is not installed on the machine's host")
            .with_hint("install its system emulator and `qemu-img` there")
    })
}

impl Machine<'_> {
    /// Makes the disk and the keys. The image itself is never written.
    pub async fn make(&mut self) -> Result<()> {
        program(&self.runner).await?;
        let image = match (&self.settings.template, &self.context.profile().image) {
            (Some(template), _) => self.build(template).await?,
            (None, image) => self.locate(image.as_deref().unwrap_or_default())?,
        };
        let info = ["qemu-img", "info", "--output=json", "--force-share"].map(PathBuf::from);
        let info = self.runner.run([&info[..], std::slice::from_ref(&image)].concat()).await;
        let info = info.map_err(|error| error.because("cannot use the image"))?;
        let info: Value = serde_json::from_str(&info).unwrap_or_default();
        let format = info["format"].as_str().unwrap_or("raw");
        let least = info["virtual-size"].as_u64().unwrap_or(0);
        let size = self.context.profile().limits.disk.map_or(least, |bytes| bytes / 512 * 512);
        if size < least {
            return Err(unsupported(
                crate::backends::packer::NAME,
                "give a disk that is smaller than the image",
            )
            .with_hint(format!("set limits.disk to at least {least}")));
        }
        let create =
            ["qemu-img", "create", "-q", "-f", "qcow2", "-F", format, "-b"].map(Into::into);
        let create = [&create[..], &[image.into(), DISK.into(), size.to_string().into()]].concat();
        self.runner.run_in(&self.remote.dir, create, None, SHORT).await?;
        self.make_keys().await
    }

    fn locate(&self, image: &str) -> Result<PathBuf> {
        match image.strip_prefix("~/") {
            Some(rest) if self.context.profile().has_ssh_host() => {
                Ok(self.runner.home().join(rest))
            }
            _ => self.context.profile().host_path("image", image.as_ref()),
        }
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
        let shell = login::shell();
        // QEMU takes a free port, and its monitor says which.
        self.runner
            .write(&self.remote.dir.join("monitor"), b"info usernet\n".into(), 0o600)
            .await?;
        let start = ["sh", "-c", r#"exec "$@" -monitor stdio <monitor >&2"#, "sh"].map(Into::into);
        let companion =
            [&start[..], &self.command(&program(&self.runner).await?, is_open)].concat();
        // The work in the machine outlasts it only if it has reached the disk.
        let halt = shell.argv("sync");
        let deadline = self.settings.boot_timeout + 2 * SHORT;
        self.remote.supervise(&self.runner, &Supervisor { companion, halt, deadline }).await?;

        self.remote.facts.port = self.port().await?;
        self.remote.note(self.context)?;
        self.log_in().await?;
        shell.install(&self.runner, &self.remote.dir).await?;
        Ok(shell.plan())
    }

    fn command(&self, program: &str, is_open: bool) -> Vec<OsString> {
        let Limits { memory, cpus, .. } = self.context.profile().limits;
        let seed =
            format!("-drive if=virtio,driver=vvfat,dir={},label=cidata,read-only=on", login::SEED);
        let words = [
            "-nodefaults -no-user-config -display none -serial null -no-reboot -pidfile qemu.pid",
            "-sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny",
            if program.ends_with("aarch64") { "-machine virt" } else { "" },
            if self.settings.emulate { "" } else { "-accel kvm" },
            // With a thread for each emulated processor, kernels have locked up.
            "-accel tcg,thread=single -cpu max -device virtio-rng-pci",
            &format!("-smp {} -m {}M", cpus.unwrap_or(1.0), memory.unwrap_or(DEFAULT_MEMORY) >> 20),
            &format!("-drive file={DISK},format=qcow2,if=virtio"),
            if self.settings.identity_file.is_some() { "" } else { &seed },
            "-device virtio-net-pci,netdev=net,romfile= -netdev",
            &format!(
                "user,id=net,restrict={},hostfwd=tcp:127.0.0.1:0-:22",
                if is_open { "off" } else { "on" }
            ),
        ];
        let words = words.iter().flat_map(|words| words.split_whitespace());
        let extra = self.settings.qemu_args.iter().map(String::as_str);
        [program].into_iter().chain(words).chain(extra).map(Into::into).collect()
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
            line.contains("qemu-system")
                && !line.to_lowercase().contains("kvm")
                && !line.contains("falling back")
        };
        log.lines()
            .rfind(is_complaint)
            .map(|line| format!(": {}", printable(line)))
            .unwrap_or_default()
    }
}
