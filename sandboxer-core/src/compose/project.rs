//! From compose files to one document, as `docker compose config` makes it.

use std::io::Read;
use std::path::{Path, PathBuf};

use sandboxer_guest::error::Context;
use sandboxer_guest::tree;
use serde_json::{Map, Value, json};

use super::forms::{self, host_path};
use super::merge::merge;
use super::variables::{Interpolation, Variables};
use super::vetting::{Runner, Vetting};
use super::{FILES, MAX_FILE, entries, items, mistake, text_of, yaml};
use crate::workspace::is_credential;
use crate::{Error, ErrorCode, Result};

/// How many files may be read, which also ends a circle of `include`s.
const MAX_FILES: usize = 256;
/// How long a chain of `include` or of `extends` may be.
const MAX_CHAIN: usize = 16;
const SECTIONS: [&str; 5] = ["services", "networks", "volumes", "configs", "secrets"];

/// Compose files that have been read, merged and vetted. No path in them leads out of the project's folder,
/// unless that was granted.
pub struct Project {
    /// Its `name`, or else that of its folder.
    pub name: String,
    /// In its long forms, with no `include`, `extends`, `env_file` or variable left.
    pub document: Value,
    pub warnings: Vec<String>,
}

impl Project {
    /// Reads `files`, each of which may be a folder that has one. Paths start at `folder`, or else at that of the
    /// first file. The variables are `given` and those of `.env`: the caller's own could hold secrets.
    pub fn read(
        files: &[PathBuf],
        folder: Option<&Path>,
        given: Variables,
        allows_host_paths: bool,
    ) -> Result<Self> {
        let files = find_files(files)?;
        let folder = folder.or(files[0].parent()).unwrap_or(Path::new("/"));
        let folder = folder.canonicalize().context(|| format!("cannot read {folder:?}"))?;
        let vetting = Vetting::new(Runner::Group { allows_host_paths }, &folder, &folder);
        let interpolation = Interpolation::default();
        let mut reader = Reader { vetting, interpolation, files: 0, room: yaml::MAX_WEIGHT };

        let folder_name = folder.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let mut variables = reader.variables(&[folder.join(".env")], given, false)?;
        variables.entry("PWD".into()).or_insert(folder.to_string_lossy().into());
        let named = variables.get("COMPOSE_PROJECT_NAME").cloned();
        variables.entry("COMPOSE_PROJECT_NAME".into()).or_insert(folder_name.clone());
        let mut document = reader.project(&files, &folder, &variables, 0)?;
        let name = named.or(text_of(&document["name"])).unwrap_or(folder_name);
        drop_inactive(&mut document, variables.get("COMPOSE_PROFILES"));

        reader.vetting.resolved(&mut document)?;
        for path in std::mem::take(&mut reader.vetting.paths) {
            reader.must_be_inside(&path)?;
        }
        Ok(Self { name, document, warnings: reader.warnings() })
    }
}

/// A folder stands for its compose file, and for the override beside that.
fn find_files(given: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let (mut files, here) = (Vec::new(), [".".into()]);
    for path in if given.is_empty() { &here } else { given } {
        let path = std::path::absolute(path).context(|| format!("cannot read {path:?}"))?;
        if !path.is_dir() {
            files.push(path);
            continue;
        }
        let found = FILES.iter().map(|name| path.join(name)).find(|file| file.exists());
        let found = found.ok_or_else(|| {
            Error::new(ErrorCode::FileNotFound, format!("there is no compose file in {path:?}"))
        })?;
        let overrides = super::overrides_of(&found);
        files.push(found);
        files.extend(overrides.into_iter().find(|file| file.exists()));
    }
    Ok(files)
}

/// Leaves out the services whose `profiles` are not asked for.
fn drop_inactive(document: &mut Value, active: Option<&String>) {
    let active: Vec<_> = active.iter().flat_map(|names| names.split(',')).map(str::trim).collect();
    let is_active = |name: &Value| active.iter().any(|it| name == it || *it == "*");
    if let Some(Value::Object(services)) = document.get_mut("services") {
        services.retain(|_, service| {
            let profiles = items(service.get_mut("profiles"));
            profiles.is_empty() || profiles.iter().any(is_active)
        });
    }
}

struct Reader<'a> {
    vetting: Vetting<'a>,
    interpolation: Interpolation,
    files: usize,
    /// What all files and all copies of services may still weigh.
    room: usize,
}

impl Reader<'_> {
    fn project(
        &mut self,
        files: &[PathBuf],
        folder: &Path,
        variables: &Variables,
        depth: usize,
    ) -> Result<Value> {
        let mut project = json!({});
        for path in files {
            // The caller may name a file anywhere. One in the folder could be a link that came with it.
            if depth > 0
                || path.parent().and_then(|it| it.canonicalize().ok()).as_deref() == Some(folder)
            {
                self.must_be_inside(path)?;
            }
            let mut document = self.file(path, folder, variables)?;
            let mut includes = document.as_object_mut().and_then(|it| it.shift_remove("include"));
            for include in items(includes.as_mut()) {
                let included = self.include(include, folder, variables, depth + 1)?;
                add_included(&mut project, included)?;
            }
            let mut services = Map::new();
            for (name, service) in document["services"].as_object().into_iter().flatten() {
                if service.get("extends").is_some() {
                    services.insert(name.clone(), self.extended(&document, name, variables, 0)?);
                }
            }
            for (name, service) in services {
                document["services"][name] = service;
            }
            merge(&mut project, document);
        }
        for (_, service) in project.get_mut("services").into_iter().flat_map(entries) {
            self.settle_service(service, folder, variables)?;
        }
        for section in ["configs", "secrets"] {
            for (_, source) in project.get_mut(section).into_iter().flat_map(entries) {
                self.settle_content(source, variables)?;
            }
        }
        Ok(project)
    }

    fn file(&mut self, path: &Path, folder: &Path, variables: &Variables) -> Result<Value> {
        let bytes = self.bytes(path)?;
        let read = yaml::parse(&bytes).and_then(|mut document| {
            self.spend(&document)?;
            // What it wraps would be merged without having been read.
            if [yaml::OVERRIDE, yaml::RESET].iter().any(|tag| document.get(tag).is_some()) {
                return Err(mistake("a whole file cannot have `!override` or `!reset`"));
            }
            self.interpolation.apply(&mut document, variables).map(|()| document)
        });
        let mut document = read.map_err(|error| error.because(&path.display().to_string()))?;
        forms::lengthen(&mut document, folder);
        Ok(document)
    }

    fn bytes(&mut self, path: &Path) -> Result<Vec<u8>> {
        let action = || format!("cannot read {path:?}");
        let too_large =
            |cause: &str| Error::new(ErrorCode::TooLarge, format!("{}: {cause}", action()));
        self.files += 1;
        if self.files > MAX_FILES {
            return Err(too_large("a project may read 256 files"));
        }
        let (file, _) = tree::open_regular(&path.canonicalize().context(action)?)?;
        let mut bytes = Vec::new();
        file.take(MAX_FILE + 1).read_to_end(&mut bytes).context(action)?;
        if bytes.len() as u64 > MAX_FILE {
            Err(too_large("it is larger than 1MiB"))
        } else {
            Ok(bytes)
        }
    }

    fn spend(&mut self, value: &Value) -> Result<()> {
        let too_large =
            || Error::new(ErrorCode::TooLarge, "the project expands to more than 32MiB");
        self.room = self.room.checked_sub(yaml::weight(value)).ok_or_else(too_large)?;
        Ok(())
    }

    /// Follows the links on the way, as far as the path exists.
    fn must_be_inside(&self, path: &Path) -> Result<()> {
        let real = path.ancestors().find_map(|part| part.canonicalize().ok());
        let below = real.as_ref().and_then(|real| real.strip_prefix(self.vetting.workspace).ok());
        let place = match below {
            None => "outside its folder",
            // A copy leaves such a folder out, which it cannot do if it starts there.
            Some(below) if is_credential(below, true) => "in a folder of credentials",
            Some(_) => return Ok(()),
        };
        self.vetting.host_path(format!("a path {place}: {path:?}"))
    }

    fn read_variables(&mut self, path: &Path, outer: &Variables) -> Result<Variables> {
        self.must_be_inside(path)?;
        let text = yaml::decode(&self.bytes(path)?);
        let read = text.and_then(|text| self.interpolation.read_file(&text, outer));
        read.map_err(|error| error.because(&path.display().to_string()))
    }

    /// Those of `files`, under the `outer` ones.
    fn variables(
        &mut self,
        files: &[PathBuf],
        outer: Variables,
        are_required: bool,
    ) -> Result<Variables> {
        let mut variables = Variables::new();
        // A virtualenv may be called `.env`.
        for path in files.iter().filter(|path| are_required || path.is_file()) {
            variables.extend(self.read_variables(path, &outer)?);
        }
        variables.extend(outer);
        Ok(variables)
    }

    fn include(
        &mut self,
        include: &mut Value,
        folder: &Path,
        variables: &Variables,
        depth: usize,
    ) -> Result<Value> {
        if depth > MAX_CHAIN {
            return Err(mistake(format!(
                "`include` goes in a circle, or more than {MAX_CHAIN} deep"
            )));
        } else if include.is_string() {
            *include = json!({ "path": include });
        }
        let mut paths = |key: &str| -> Vec<_> {
            let texts = items(include.get_mut(key)).iter().filter_map(Value::as_str);
            texts.map(|text| host_path(folder, text)).collect()
        };
        let (files, env_files, own_folder) =
            (paths("path"), paths("env_file"), paths("project_directory"));
        let first = files.first().ok_or_else(|| mistake("an `include` has no path"))?;
        let own_folder = own_folder.into_iter().next().unwrap_or(first.with_file_name(""));
        let variables = match env_files.is_empty() {
            true => self.variables(&[own_folder.join(".env")], variables.clone(), false)?,
            false => self.variables(&env_files, variables.clone(), true)?,
        };
        self.project(&files, &own_folder, &variables, depth)
    }

    /// A service of `document`, laid over the one that it extends.
    fn extended(
        &mut self,
        document: &Value,
        name: &str,
        variables: &Variables,
        depth: usize,
    ) -> Result<Value> {
        let Value::Object(mut service) = document["services"][name].clone() else {
            return Err(mistake(format!("`extends` names {name:?}, which is no service")));
        };
        self.spend(&document["services"][name])?;
        let Some(extends) = service.shift_remove("extends") else { return Ok(service.into()) };
        if depth == MAX_CHAIN {
            return Err(mistake(format!(
                "`extends` goes in a circle, or more than {MAX_CHAIN} deep"
            )));
        }
        let other = match extends["file"].as_str().map(Path::new) {
            Some(path) => {
                self.must_be_inside(path)?;
                Some(self.file(path, &path.with_file_name(""), variables)?)
            }
            None => None,
        };
        let base_name = extends["service"].as_str().unwrap_or_default();
        let mut base =
            self.extended(other.as_ref().unwrap_or(document), base_name, variables, depth + 1)?;
        merge(&mut base, service.into());
        Ok(base)
    }

    /// Settles what depends on the folder and the variables of the service's own project.
    fn settle_service(
        &mut self,
        service: &mut Value,
        folder: &Path,
        variables: &Variables,
    ) -> Result<()> {
        let Some(fields) = service.as_object_mut() else { return Ok(()) };
        let mut environment = json!({});
        for file in items(fields.shift_remove("env_file").as_mut()) {
            let path = Path::new(file["path"].as_str().unwrap_or_default());
            if file.get("format").is_some() {
                return Err(Error::new(
                    ErrorCode::Unsupported,
                    "a group cannot honour `env_file.format`",
                ));
            } else if path.exists() || text_of(&file["required"]).as_deref() != Some("false") {
                merge(&mut environment, json!(self.read_variables(path, variables)?));
            }
        }
        merge(&mut environment, fields.shift_remove("environment").unwrap_or_default());
        self.fill_unset(&mut environment, variables)?;
        fields.insert("environment".into(), environment);
        if let Some(Value::Object(build)) = fields.get_mut("build") {
            build.entry("context").or_insert(folder.to_string_lossy().into());
            build.get_mut("args").map(|args| self.fill_unset(args, variables)).transpose()?;
        }
        Ok(())
    }

    /// A name with no value takes that of the variable.
    fn fill_unset(&mut self, mapping: &mut Value, variables: &Variables) -> Result<()> {
        for (name, value) in entries(mapping).filter(|(_, value)| value.is_null()) {
            *value = json!(variables.get(name));
            self.spend(value)?;
            self.interpolation.unset.extend(value.is_null().then(|| name.clone()));
        }
        Ok(())
    }

    /// A secret or a config that is a variable gets that as its `content`.
    fn settle_content(&mut self, source: &mut Value, variables: &Variables) -> Result<()> {
        let name = source.as_object_mut().and_then(|it| it.shift_remove("environment"));
        let Some(name) = name.as_ref().and_then(text_of) else { return Ok(()) };
        let unset = || {
            mistake(format!("{name} is not set"))
                .with_hint("set it in `.env`, or with `env` (`--env`)")
        };
        source["content"] = json!(variables.get(&name).ok_or_else(unset)?);
        self.spend(source)
    }

    fn warnings(self) -> Vec<String> {
        let Interpolation { unset, emptied, .. } = self.interpolation;
        let (withheld, missing): (Vec<_>, Vec<_>) =
            unset.into_iter().partition(|name| std::env::var_os(name).is_some());
        let missing: Vec<_> = missing.into_iter().filter(|name| emptied.contains(name)).collect();
        let mut warnings = self.vetting.warnings;
        if !withheld.is_empty() {
            warnings.push(format!(
                "the compose file did not get {withheld:?} from this process's environment; `env` (`--env NAME`) gives it one"
            ));
        }
        if !missing.is_empty() {
            warnings.push(format!(
                "the compose file's variables {missing:?} are not set, and count as empty"
            ));
        }
        warnings
    }
}

/// As in Compose, two included files may not give one name two meanings.
fn add_included(project: &mut Value, mut included: Value) -> Result<()> {
    for section in SECTIONS {
        for (name, member) in included.get_mut(section).into_iter().flat_map(entries) {
            if !project[section].is_object() {
                project[section] = json!({});
            }
            match project[section].get(name) {
                Some(known) if known != member => {
                    return Err(mistake(format!(
                        "two files that are included define {section}.{name}"
                    )));
                }
                _ => project[section][name] = member.take(),
            }
        }
    }
    Ok(())
}
