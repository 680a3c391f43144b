//! The configuration of the image that a stage is making, and the instructions that change it.

use serde_json::{Value, json};

use super::dockerfile::{Command, Pair, Setting, Step};
use super::words::Scope;
use crate::image::{ARCHITECTURES, DiffIds, StepRecord};
use crate::parse_duration;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const MAX_PORTS: usize = 1 << 17;
const HEALTH_TIMES: [(&str, &str); 4] = [
    ("interval", "Interval"),
    ("timeout", "Timeout"),
    ("start-period", "StartPeriod"),
    ("start-interval", "StartInterval"),
];

#[derive(Clone)]
pub struct Draft {
    /// All of it, also what the base image has that means nothing here.
    document: Value,
    pub files: DiffIds,
    /// Whether this stage has a `CMD` of its own, which an `ENTRYPOINT` then keeps.
    has_cmd: bool,
}

impl Draft {
    /// Starts from an image's configuration. For `scratch`, that is null.
    pub fn on(mut document: Value) -> Self {
        if document.is_null() {
            document = json!({ "architecture": ARCHITECTURES[0], "os": "linux" });
        }
        if !document["config"].is_object() {
            document["config"] = json!({});
        }
        let files: DiffIds =
            serde_json::from_value(document["rootfs"]["diff_ids"].take()).unwrap_or_default();
        // An engine refuses a history that does not account for each layer.
        let history = document["history"].as_array().into_iter().flatten();
        if history.filter(|step| step["empty_layer"] != true).count() != files.len()
            || files.is_empty()
        {
            document["history"] = files.iter().map(|_| json!({})).collect();
        }
        let mut draft = Self { document, files, has_cmd: false };
        if draft.env().iter().all(|(name, _)| name != "PATH") {
            draft.set_variable("PATH", DEFAULT_PATH);
        }
        draft
    }

    /// Begins a stage on it. Gives the instructions that `ONBUILD` has left for that.
    pub fn begin_stage(&mut self) -> Vec<String> {
        self.has_cmd = false;
        let triggers = self.document["config"].as_object_mut().and_then(|it| it.remove("OnBuild"));
        triggers.as_ref().map(strings).unwrap_or_default()
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut document = self.document.clone();
        document["rootfs"] = json!({ "type": "layers", "diff_ids": self.files });
        document.to_string().into()
    }

    pub fn env(&self) -> Vec<(String, String)> {
        let entries = strings(&self.document["config"]["Env"]);
        entries
            .iter()
            .filter_map(|it| it.split_once('='))
            .map(|(k, v)| (k.into(), v.into()))
            .collect()
    }

    pub fn user(&self) -> Option<&str> {
        self.document["config"]["User"].as_str().filter(|user| !user.is_empty())
    }

    /// `path` as an absolute one, from the working directory. A slash or a dot at its end leaves a slash.
    pub fn absolute(&self, path: &str) -> String {
        let start =
            self.document["config"]["WorkingDir"].as_str().filter(|_| !path.starts_with('/'));
        let mut names = Vec::new();
        for name in start.unwrap_or_default().split('/').chain(path.split('/')) {
            match name {
                "" | "." => {}
                ".." => drop(names.pop()),
                name => names.push(name),
            }
        }
        let is_folder = matches!(path.rsplit('/').next(), Some("" | "."));
        names.extend((is_folder && !names.is_empty()).then_some(""));
        format!("/{}", names.join("/"))
    }

    pub fn set_workdir(&mut self, path: &str) {
        let path = Some(path.trim_end_matches('/')).filter(|path| !path.is_empty());
        self.document["config"]["WorkingDir"] = path.unwrap_or("/").into();
    }

    pub fn argv(&self, command: &Command) -> Vec<String> {
        match command {
            Command::Exec(argv) => argv.clone(),
            Command::Shell(script) => {
                let shell =
                    Some(strings(&self.document["config"]["Shell"])).filter(|it| !it.is_empty());
                [shell.unwrap_or(vec!["/bin/sh".into(), "-c".into()]), vec![script.clone()]]
                    .concat()
            }
        }
    }

    /// Adds a step to the history, and takes over the files that it `made`.
    pub fn note(&mut self, step: &Step, made: Option<&StepRecord>) {
        let mut entry = json!({ "created_by": step.line.text });
        match made.filter(|made| made.files != self.files) {
            None => entry["empty_layer"] = true.into(),
            Some(made) => {
                // With no overlay, the new layer takes the place of all.
                if made.files.len() <= self.files.len() {
                    self.document["history"] = json!([]);
                }
                self.files = made.files.clone();
                entry["created"] = json!(made.created);
                self.document["created"] = json!(made.created);
            }
        }
        self.document["history"].as_array_mut().into_iter().for_each(|it| it.push(entry.clone()));
    }

    pub fn apply(&mut self, setting: &Setting, step: &Step, scope: &Scope) -> Result<(), String> {
        let expand_all = |words: &[String]| -> Result<Vec<_>, _> {
            words.iter().map(|it| scope.expand(it)).collect()
        };
        let (key, value) = match setting {
            Setting::Cmd(command) => {
                self.has_cmd = true;
                ("Cmd", json!(self.argv(command)))
            }
            Setting::Entrypoint(command) => {
                if !self.has_cmd {
                    self.document["config"].as_object_mut().map(|it| it.remove("Cmd"));
                }
                ("Entrypoint", json!(self.argv(command)))
            }
            Setting::Env(pairs) => {
                expand_pairs(pairs, scope)?
                    .iter()
                    .for_each(|(name, value)| self.set_variable(name, value));
                return Ok(());
            }
            Setting::Label(pairs) => {
                let labels = expand_pairs(pairs, scope)?.into_iter();
                (
                    "Labels",
                    self.extended("Labels", labels.map(|(name, value)| (name, value.into()))),
                )
            }
            Setting::Expose(words) => {
                let mut all = Vec::new();
                let known =
                    self.document["config"]["ExposedPorts"].as_object().map_or(0, |it| it.len());
                for word in expand_all(words)?.join(" ").split_whitespace() {
                    all.extend(ports(word)?.into_iter().map(|it| (it, json!({}))));
                    if known + all.len() > MAX_PORTS {
                        return Err(format!("an image may expose {MAX_PORTS} ports"));
                    }
                }
                ("ExposedPorts", self.extended("ExposedPorts", all.into_iter()))
            }
            Setting::Volume(paths) => (
                "Volumes",
                self.extended("Volumes", expand_all(paths)?.into_iter().map(|it| (it, json!({})))),
            ),
            Setting::Healthcheck(test) => ("Healthcheck", healthcheck(test.as_ref(), step)?),
            Setting::Onbuild(text) => (
                "OnBuild",
                json!([strings(&self.document["config"]["OnBuild"]), vec![text.clone()]].concat()),
            ),
            Setting::Shell(argv) => ("Shell", json!(argv)),
            Setting::Stopsignal(signal) => ("StopSignal", scope.expand(signal)?.into()),
            Setting::User(user) => ("User", scope.expand(user)?.into()),
            Setting::Maintainer(name) => {
                self.document["author"] = json!(name);
                return Ok(());
            }
        };
        self.document["config"][key] = value;
        Ok(())
    }

    fn set_variable(&mut self, name: &str, value: &str) {
        let mut env = strings(&self.document["config"]["Env"]);
        let entry = format!("{name}={value}");
        match env.iter_mut().find(|known| known.split('=').next() == Some(name)) {
            Some(known) => *known = entry,
            None => env.push(entry),
        }
        self.document["config"]["Env"] = json!(env);
    }

    fn extended(&self, key: &str, more: impl Iterator<Item = (String, Value)>) -> Value {
        let mut table = self.document["config"][key].as_object().cloned().unwrap_or_default();
        table.extend(more);
        table.into()
    }
}

fn strings(list: &Value) -> Vec<String> {
    serde::Deserialize::deserialize(list).unwrap_or_default()
}

fn expand_pairs(pairs: &[Pair], scope: &Scope) -> Result<Vec<(String, String)>, String> {
    let expand = |(name, value): &Pair| {
        Ok((scope.expand(name)?, scope.expand(value.as_deref().unwrap_or_default())?))
    };
    pairs.iter().map(expand).collect()
}

/// Each port of `80`, `53/udp` or `8000-8010`.
fn ports(word: &str) -> Result<Vec<String>, String> {
    let (numbers, protocol) = word.split_once('/').unwrap_or((word, "tcp"));
    // A port of the host before it means nothing.
    let numbers = numbers.rsplit(':').next().unwrap_or(numbers);
    let (first, last) = numbers.split_once('-').unwrap_or((numbers, numbers));
    match (first.parse::<u16>(), last.parse(), protocol.to_ascii_lowercase()) {
        (Ok(first), Ok(last), protocol)
            if first <= last && ["tcp", "udp", "sctp"].contains(&&*protocol) =>
        {
            Ok((first..=last).map(|port| format!("{port}/{protocol}")).collect())
        }
        _ => Err(format!("{word:?} is not a port")),
    }
}

fn healthcheck(test: Option<&Command>, step: &Step) -> Result<Value, String> {
    let test = match test {
        None => json!(["NONE"]),
        Some(Command::Shell(script)) => json!(["CMD-SHELL", script]),
        Some(Command::Exec(argv)) => json!([&["CMD".to_owned()], &argv[..]].concat()),
    };
    let mut check = json!({ "Test": test });
    for (flag, key) in HEALTH_TIMES {
        if let Some(text) = step.flag(flag) {
            let time = parse_duration(text).map_err(|error| format!("--{flag}: {error}"))?;
            check[key] = (time.as_nanos() as u64).into();
        }
    }
    if let Some(text) = step.flag("retries") {
        check["Retries"] =
            text.parse::<u32>().map_err(|error| format!("--retries: {error}"))?.into();
    }
    Ok(check)
}
