//! What a pod's status says.

use serde_json::Value;

use crate::model::printable;
use crate::{Error, ErrorCode};

/// What a registry says when asking again cannot help.
const REFUSALS: [&str; 6] = [
    "not found",
    "manifest unknown",
    "denied",
    "unauthorized",
    "authorization failed",
    "forbidden",
];

pub fn failed(message: String) -> Error {
    Error::new(ErrorCode::BackendFailed, printable(&message))
}

fn containers(pod: &Value) -> impl Iterator<Item = &Value> {
    let list = |key| pod["status"][key].as_array().into_iter().flatten();
    list("initContainerStatuses").chain(list("containerStatuses"))
}

pub fn state<'a>(pod: &'a Value, container: &str) -> &'a Value {
    containers(pod).find(|it| it["name"] == container).map_or(&Value::Null, |it| &it["state"])
}

pub fn condition<'a>(pod: &'a Value, kind: &str) -> &'a Value {
    let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|it| it["type"] == kind).unwrap_or(&Value::Null)
}

pub fn words(value: &Value) -> String {
    ["reason", "message"]
        .iter()
        .filter_map(|key| value[key].as_str())
        .map(str::trim)
        .collect::<Vec<_>>()
        .join(": ")
}

fn cannot_pull(container: &Value) -> Error {
    failed(format!("cannot pull {}: {}", container["image"], words(&container["state"]["waiting"])))
        .with_hint("check image, kubernetes.helper_image and kubernetes.pull_secrets")
}

/// The last failure of a pull that the kubelet will try again.
pub fn pull_failure(event: &Value) -> Option<Error> {
    let has_failed = |container: &&Value| {
        let waiting = &container["state"]["waiting"];
        // The node also limits its own rate of pulls, which is no failure.
        words(waiting).contains("ImagePull") && !words(waiting).contains("QPS")
    };
    containers(&event["object"]).find(has_failed).map(cannot_pull)
}

/// Why the pod of this event will never start.
pub fn start_failure(event: &Value) -> Option<Error> {
    let pod = &event["object"];
    let of_a_container = containers(pod).find_map(|container| {
        let waiting = &container["state"]["waiting"];
        let ended = &container["state"]["terminated"];
        match (waiting["reason"].as_str().unwrap_or_default(), ended["exitCode"].as_i64()) {
            ("ErrImagePull" | "ImagePullBackOff", _) => {
                let said = words(waiting).to_lowercase();
                REFUSALS.iter().any(|it| said.contains(it)).then(|| cannot_pull(container))
            }
            (reason, _) if reason.contains("Image") => Some(cannot_pull(container)),
            (reason, _) if reason.ends_with("Error") => {
                Some(failed(format!("the pod cannot start: {}", words(waiting))))
            }
            (_, Some(1..)) => Some(failed(format!(
                "the pod's container {} has failed: {}",
                container["name"],
                words(ended)
            ))),
            _ => None,
        }
    });
    let has_ended = event["type"] == "DELETED" || pod["status"]["phase"] == "Failed";
    of_a_container.or_else(|| {
        has_ended.then(|| {
            failed(format!("the pod ended as it started {}", words(&pod["status"])).trim().into())
        })
    })
}

#[test]
fn a_failed_pull_is_final_only_if_the_registry_has_refused() {
    for (reason, message, is_final) in [
        ("ErrImagePull", "dial tcp: i/o timeout", false),
        ("ErrImagePull", "unexpected status: 503 Service Unavailable", false),
        ("ImagePullBackOff", "Back-off pulling image", false),
        ("ErrImagePull", "failed to resolve reference: not found", true),
        ("ErrImagePull", "401 Unauthorized", true),
        ("InvalidImageName", "", true),
    ] {
        let container =
            serde_json::json!({"state": {"waiting": {"reason": reason, "message": message}}});
        let event = serde_json::json!({"object": {"status": {"containerStatuses": [container]}}});
        assert_eq!(start_failure(&event).is_some(), is_final, "{message}");
        assert!(is_final || pull_failure(&event).is_some(), "{message}");
    }
}
