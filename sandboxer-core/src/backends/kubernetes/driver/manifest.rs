//! The pod that is asked for. Nothing of an identity is in it.

use sandboxer_guest::plan::WORKDIR;
use sandboxer_guest::plan::remote::{POD_LINK, POD_SETUID, POD_SHIM};
use serde_json::{Value, json};

use crate::backend::SandboxContext;
use crate::backend::kit::container::DEFAULT_IMAGE;
use crate::backends::kubernetes::plan::{DEFAULT_ID, Settings, restricted_id};
use crate::profile::{NetworkMode, Pull};

pub const INSTALLER: &str = "install";
pub const SHIM: &str = "keeper";
pub const SANDBOX: &str = "sandbox";

const TOOLS: &str = "/.sandboxer";
pub const GUEST: &str = "/.sandboxer/guest";

pub const STATE_LABEL: &str = "sandboxer.estate";
pub const PID_SCOPE_LABEL: &str = "sandboxer.vantage";

const HOME: &str = "/home/sandbox";

/// The script of the init container. It makes what a restricted pod's workload cannot, and waits until
/// the guest has been copied in. It gives up in time, for a creator that has died.
const INSTALL: &str = r#"
    cd /.sandboxer; mkdir workspace home
    printf 'root:x:0:0:root:/root:/bin/sh\nsandbox:x:%s:%s:sandbox:/home/sandbox:/bin/sh\n' "$0" "$0" >passwd
    printf 'root:x:0:\nsandbox:x:%s:\n' "$0" >group
    left=$1; until [ -e guest ]; do [ $((left -= 50)) -gt 0 ]; sleep 0.05; done
"#;

pub fn pid_scope() -> String {
    let (boot, pid_namespace) = crate::state::pid_scope().unwrap_or_default();
    format!("{boot}-{pid_namespace}")
}

pub fn pod(context: &SandboxContext, settings: &Settings) -> Value {
    let profile = context.profile();
    let image = profile.image.as_deref().unwrap_or(DEFAULT_IMAGE);
    let mut modes = vec![context.network(), profile.network.mode];
    modes.dedup();
    let networks =
        modes.iter().map(|mode| if *mode == NetworkMode::Open { "open" } else { "closed" });
    let retention = settings.retention.as_secs().to_string();
    let command =
        |role| [GUEST, role, &retention].into_iter().chain(networks.clone()).collect::<Value>();
    let id = restricted_id(profile).filter(|_| settings.restricted);

    let mount = |name, path, read_only: bool| json!({ "name": name, "mountPath": path, "readOnly": read_only });
    let small = json!({ "requests": { "cpu": "5m", "memory": "16Mi" }, "limits": { "cpu": "1", "memory": "256Mi" } });
    let harmless =
        json!({ "allowPrivilegeEscalation": false, "capabilities": { "drop": ["ALL"] } });
    // By default the cluster decides, as its administrator may have.
    let pull = match profile.pull {
        Pull::Missing => None,
        Pull::Always => Some("Always"),
        Pull::Never => Some("Never"),
    };
    let env = match id {
        Some(_) => Some(json!([{ "name": "HOME", "value": HOME }])),
        None => context.plan().setuid.then(|| json!([{ "name": POD_SETUID, "value": "1" }])),
    };
    let installer = json!({
        "name": INSTALLER, "image": settings.helper_image, "command": ["sh", "-ec", INSTALL, id.unwrap_or(DEFAULT_ID).to_string(), settings.timeout.as_millis().to_string()],
        "securityContext": harmless, "resources": small, "volumeMounts": [mount("tools", TOOLS, false)],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    });
    // Nothing of the image runs in it. It has that image so that it runs as its user, which tells us who that is.
    let shim = json!({
        "name": SHIM, "image": image, "command": command("pod-shim"), "workingDir": "/", "imagePullPolicy": pull,
        "securityContext": harmless, "resources": small, "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [mount("tools", TOOLS, true), mount("link", POD_LINK, false), mount("keeper", POD_SHIM, false)],
    });

    let mut mounts = vec![
        mount("tools", TOOLS, true),
        mount("link", POD_LINK, true),
        mount("shm", "/dev/shm", false),
    ];
    let mut security = harmless.clone();
    if id.is_some() {
        let workdir = context.plan().workdir.to_str().unwrap_or(WORKDIR);
        if !context.plan().workdir.starts_with(WORKDIR) {
            mounts.push(json!({ "name": "tools", "subPath": "workspace", "mountPath": WORKDIR }));
        }
        let parts = [
            ("workspace", workdir),
            ("home", HOME),
            ("passwd", "/etc/passwd"),
            ("group", "/etc/group"),
        ];
        mounts
            .extend(parts.map(
                |(part, path)| json!({ "name": "tools", "subPath": part, "mountPath": path }),
            ));
    } else {
        let to_unplug = ["NET_ADMIN", "SETPCAP"]
            .into_iter()
            .filter(|_| profile.network.mode != NetworkMode::Open);
        security["capabilities"]["add"] =
            context.plan().capabilities.iter().map(String::as_str).chain(to_unplug).collect();
        security["allowPrivilegeEscalation"] = context.plan().setuid.into();
        security["runAsUser"] = 0.into();
        security["runAsGroup"] = 0.into();
    }
    let limits = &profile.limits;
    let amounts = [
        ("memory", limits.memory.map(|bytes| bytes.to_string())),
        ("cpu", limits.for_kernel().millicpus.map(|millis| format!("{millis}m"))),
        ("ephemeral-storage", limits.disk.map(|bytes| bytes.to_string())),
    ];
    let amounts: Value =
        amounts.into_iter().filter_map(|(name, amount)| Some((name, amount?))).collect();
    let sandbox = json!({
        "name": SANDBOX, "image": image, "command": command("pod-guest"), "workingDir": id.map(|_| "/"), "imagePullPolicy": pull,
        "env": env,
        "securityContext": security, "resources": { "requests": amounts, "limits": amounts }, "volumeMounts": mounts,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    });

    let mut labels = json!(settings.labels);
    labels["app.kubernetes.io/managed-by"] = "sandboxer".into();
    labels[STATE_LABEL] = context.state_dir().label().into();
    labels[PID_SCOPE_LABEL] = pid_scope().into();
    // For a pod whose shim never started, or has failed to end it.
    let deadline = settings.timeout
        + profile.exec.timeout * (profile.setup.len() as u32 + 1)
        + profile.max_ttl
        + settings.retention;
    let shm = json!({ "medium": "Memory", "sizeLimit": limits.container_shm().unwrap_or(64 << 20).to_string() });
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {
            "name": context.id(), "labels": labels,
            "annotations": { "kubectl.kubernetes.io/default-container": SANDBOX, "cluster-autoscaler.kubernetes.io/safe-to-evict": "false" },
        },
        "spec": {
            "restartPolicy": "Never", "terminationGracePeriodSeconds": 0, "activeDeadlineSeconds": deadline.as_secs().min(i32::MAX as u64),
            "automountServiceAccountToken": false, "enableServiceLinks": false, "hostname": "sandbox",
            "runtimeClassName": settings.runtime_class, "nodeSelector": settings.node_selector, "tolerations": settings.tolerations,
            "imagePullSecrets": settings.pull_secrets.iter().map(|name| json!({ "name": name })).collect::<Value>(),
            "securityContext": { "seccompProfile": { "type": "RuntimeDefault" }, "runAsNonRoot": id.map(|_| true), "runAsUser": id, "runAsGroup": id },
            "initContainers": [installer], "containers": [shim, sandbox],
            "volumes": [
                { "name": "tools", "emptyDir": {} }, { "name": "link", "emptyDir": {} }, { "name": "keeper", "emptyDir": {} },
                { "name": "shm", "emptyDir": shm },
            ],
        },
    })
}
