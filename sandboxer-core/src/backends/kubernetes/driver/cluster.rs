//! One namespace of one cluster, through `kubectl`, and what its refusals mean.
//!
//! Requests go by their path, so that each is one call with no discovery before it.

use std::ffi::OsString;
use std::fs;
use std::io::{Seek, Write};
use std::path::PathBuf;
use std::time::Duration;

use sandboxer_guest::error::Context;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::backends::kubernetes::plan::{NETWORK_FIX, Settings, program};
use crate::host::Tool;
use crate::state::{MACHINES, StateDir, parse_versioned};
use crate::{Error, ErrorCode, Result, SandboxId};

const OWN_NAMESPACE: &str = "/var/run/secrets/kubernetes.io/serviceaccount/namespace";
const REQUEST_LIMIT: Duration = Duration::from_secs(60);
const NOTE_VERSION: u32 = 1;
const NOTE_PREFIX: &str = "cluster-";

/// Where a pod is, in terms that still hold when the user's current context has changed.
#[derive(Serialize, Deserialize)]
pub struct Place {
    kubeconfig: Option<String>,
    /// `None` from inside a cluster.
    context: Option<String>,
    namespace: String,
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the namespace {:?}", self.namespace)?;
        self.context.iter().try_for_each(|context| write!(f, " of {context:?}"))
    }
}

impl Place {
    pub async fn find(state: &StateDir, settings: &Settings) -> Result<Self> {
        let tool = Tool::with_our_environment(state, program()?)?;
        let chosen = settings.context.iter().map(|context| format!("--context={context}"));
        let view = ["config", "view", "--minify", "--output=json"]
            .map(String::from)
            .into_iter()
            .chain(chosen);
        let (context, namespace) = match tool.subprocess(view).run().await {
            Ok(json) => {
                let context =
                    &serde_json::from_str::<Value>(&json).unwrap_or_default()["contexts"][0];
                let text = |value: &Value| value.as_str().map(String::from);
                (text(&context["name"]), text(&context["context"]["namespace"]))
            }
            Err(error) => match (&settings.context, fs::read_to_string(OWN_NAMESPACE)) {
                (None, Ok(namespace)) => (None, Some(namespace.trim().into())),
                _ => {
                    return Err(error
                        .reword(ErrorCode::BackendUnavailable, |said| {
                            format!("no cluster is configured ({said})")
                        })
                        .with_hint(
                            "set KUBECONFIG, or kubernetes.context to a context that it has",
                        ));
                }
            },
        };
        let namespace = settings.namespace.clone().or(namespace).unwrap_or("default".into());
        if namespace.is_empty()
            || !namespace.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-')
        {
            return Err(Error::new(
                ErrorCode::InvalidProfile,
                format!("{namespace:?} is not the name of a namespace"),
            ));
        }
        let absolute = |list: OsString| {
            let paths =
                std::env::split_paths(&list).filter_map(|path| std::path::absolute(path).ok());
            std::env::join_paths(paths).ok()?.into_string().ok()
        };
        Ok(Self {
            kubeconfig: std::env::var_os("KUBECONFIG").and_then(absolute),
            context,
            namespace,
        })
    }

    /// Has `gc` look here from now on. It asks no other cluster.
    pub fn note_use(&self, state: &StateDir) -> Result<()> {
        let mut json = serde_json::json!(self);
        json["version"] = NOTE_VERSION.into();
        let json = json.to_string();
        let path = state
            .make(MACHINES)?
            .join(format!("{NOTE_PREFIX}{:.16}.json", blake3::hash(json.as_bytes()).to_hex()));
        if fs::read(&path).is_ok_and(|known| known == json.as_bytes()) {
            return Ok(());
        }
        Ok(fs::write(&path, json).context(|| format!("cannot write {path:?}"))?)
    }

    pub fn used(state: &StateDir) -> Vec<Self> {
        let entries = state.path().join(MACHINES).read_dir().into_iter().flatten().flatten();
        let notes =
            entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(NOTE_PREFIX));
        let read = |path: PathBuf| {
            let place = parse_versioned(&fs::read(&path).ok()?, NOTE_VERSION, path.display());
            place.inspect_err(|error| tracing::warn!("gc passes over a cluster: {error}")).ok()
        };
        notes.filter_map(|note| read(note.path())).collect()
    }
}

pub struct Cluster {
    pub tool: Tool,
    pub place: Place,
}

impl Cluster {
    pub fn new(state: &StateDir, place: Place) -> Result<Self> {
        let mut tool = Tool::with_our_environment(state, program()?)?;
        tool.env.retain(|(name, _)| name != "KUBECONFIG");
        tool.env.extend(place.kubeconfig.iter().map(|paths| ("KUBECONFIG".into(), paths.into())));
        // A user's preferences can add flags to any verb.
        tool.env.push(("KUBERC".into(), "off".into()));
        Ok(Self { tool, place })
    }

    fn args(&self, args: &[&str]) -> Vec<String> {
        let context = self.place.context.iter().map(|context| format!("--context={context}"));
        context.chain(args.iter().map(ToString::to_string)).collect()
    }

    fn pods(&self, rest: &str) -> String {
        format!("--raw=/api/v1/namespaces/{}/pods{rest}", self.place.namespace)
    }

    pub fn exec_args(&self, pod: &SandboxId, container: &str, argv: &[&str]) -> Vec<String> {
        let start = [
            "exec",
            "--stdin",
            "--quiet",
            "--namespace",
            &self.place.namespace,
            "--container",
            container,
            pod.as_str(),
            "--",
        ];
        self.args(&[&start, argv].concat())
    }

    /// Runs `kubectl`, and retries while the failure [`is_passing`], beyond the ten tries of its own.
    pub async fn run(&self, args: &[String], stdin: &[u8]) -> Result<String> {
        let mut pauses = [500, 1000, 2000, 4000, 8000, 16000].into_iter();
        loop {
            let mut input = fs::File::from(
                rustix::fs::memfd_create("stdin", rustix::fs::MemfdFlags::CLOEXEC)
                    .context(|| "cannot run kubectl")?,
            );
            input
                .write_all(stdin)
                .and_then(|()| input.rewind())
                .context(|| "cannot run kubectl")?;
            let ran = self.tool.subprocess(args).stdin(input).limit(REQUEST_LIMIT).run().await;
            match (ran, pauses.next()) {
                (Err(error), Some(pause)) if is_passing(&error) => {
                    tokio::time::sleep(Duration::from_millis(
                        pause / 2 + crate::model::random()? % pause,
                    ))
                    .await;
                }
                (ran, _) => return ran.map_err(explain),
            }
        }
    }

    pub async fn create(&self, manifest: &Value) -> Result<Value> {
        let create = self.args(&["create", &self.pods(""), "--filename=-"]);
        match self.run(&create, manifest.to_string().as_bytes()).await {
            // The name is new. So an earlier try has made it, and only its answer was lost.
            Err(error) if error.message().contains("(AlreadyExists)") => {
                let name = manifest["metadata"]["name"].as_str().unwrap_or_default();
                self.get(&format!("/{name}")).await?.ok_or(error)
            }
            created => Ok(serde_json::from_str(&created?).unwrap_or_default()),
        }
    }

    /// `rest` follows the path of the namespace's pods. `None` if there is no such pod.
    pub async fn get(&self, rest: &str) -> Result<Option<Value>> {
        match self.run(&self.args(&["get", &self.pods(rest)]), &[]).await {
            Err(error) if error.message().contains("(NotFound)") => Ok(None),
            json => Ok(Some(serde_json::from_str(&json?).unwrap_or_default())),
        }
    }

    pub async fn delete(&self, pod: &SandboxId) -> Result<()> {
        match self.run(&self.args(&["delete", &self.pods(&format!("/{pod}"))]), &[]).await {
            Err(error) if error.message().contains("(NotFound)") => Ok(()),
            deleted => deleted.map(drop),
        }
    }

    /// Gives the last event on the pod, once that is `enough` or the server has ended the watch.
    pub async fn watch(
        &self,
        pod: &SandboxId,
        limit: Duration,
        enough: impl Fn(&Value) -> bool + Sync,
    ) -> Result<Value> {
        let query = format!(
            "?watch=1&fieldSelector=metadata.name%3D{pod}&timeoutSeconds={}",
            limit.as_secs().max(1)
        );
        let last = |events: &[u8]| {
            let line =
                events.split_inclusive(|byte| *byte == b'\n').rfind(|line| line.ends_with(b"\n"));
            serde_json::from_slice::<Value>(line.unwrap_or_default()).unwrap_or_default()
        };
        let until = |events: &[u8]| enough(&last(events));
        let subprocess = self
            .tool
            .subprocess(self.args(&["get", &self.pods(&query)]))
            .limit(limit + REQUEST_LIMIT);
        subprocess.until(&until).run().await.map(|events| last(events.as_bytes())).map_err(explain)
    }
}

/// Whether the same request may well succeed later: the server is busy or restarting, or has lost its store's leader.
pub fn is_passing(error: &Error) -> bool {
    const SIGNS: [&str; 10] = [
        "(TooManyRequests)",
        "(Conflict)",
        "(InternalError)",
        "(ServiceUnavailable)",
        "(ServerTimeout)",
        "(Timeout)",
        "etcdserver:",
        "unexpected EOF",
        "connection reset by peer",
        "http2: ",
    ];
    SIGNS.iter().any(|sign| error.message().contains(sign))
}

/// Adds the cause and the fix to an error that holds what `kubectl` printed.
pub fn explain(error: Error) -> Error {
    let says = |words: &[&str]| words.iter().any(|words| error.message().contains(words));
    let (code, cause, hint) = if says(&["violates PodSecurity"]) && says(&["(Forbidden)"]) {
        let fix =
            if says(&["NET_ADMIN"]) { NETWORK_FIX } else { "set kubernetes.restricted = true" };
        (ErrorCode::Unsupported, "the namespace's Pod Security level does not admit the pod", fix)
    } else if says(&["exceeded quota", "failed quota"]) {
        (
            ErrorCode::ResourceExhausted,
            "the namespace's quota does not admit the pod",
            "destroy other sandboxes, or set limits that fit it",
        )
    } else if says(&["(TooManyRequests)"]) {
        (
            ErrorCode::ResourceExhausted,
            "the API server keeps asking for fewer requests",
            "create fewer sandboxes at once",
        )
    } else if says(&[
        "cannot create resource",
        "cannot get resource",
        "cannot list resource",
        "cannot watch resource",
        "cannot delete resource",
        "(Unauthorized)",
    ]) {
        (
            ErrorCode::BackendUnavailable,
            "a permission in the cluster is missing",
            "it needs create, get, list, watch and delete on pods, and create and get on pods/exec",
        )
    } else if says(&["Unable to connect to the server", "was refused", "did not finish within"]) {
        (
            ErrorCode::BackendUnavailable,
            "the API server cannot be reached",
            "check that `kubectl get pods` works",
        )
    } else if says(&[" is invalid"]) {
        (
            ErrorCode::InvalidProfile,
            "the cluster does not take the profile's settings",
            "check the [kubernetes] table",
        )
    } else {
        return error;
    };
    error.reword(code, |said| format!("{cause} ({said})")).with_hint(hint)
}
