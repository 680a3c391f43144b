//! Finding the caller's toolchains.
//!
//! Each is shown where it is on the host, since its scripts and its caches hold that path. A folder such as `~/.cargo`
//! or `~/.m2` is never shown whole: only the parts that are named here, so the tokens beside them stay behind.

use std::fs;
use std::path::{Path, PathBuf};

use sandboxer_guest::plan::launch::USUAL_PATH;
use url::Url;

use crate::host::find_program;
use crate::profile::Toolchain;
use crate::state::{HostTools, Shown, What};

/// What an installation may keep of its user's logins.
const SECRETS: [&str; 8] = [
    "etc/npmrc",
    "pip.conf",
    ".condarc",
    "condarc",
    "conda-meta",
    "pkgs",
    "conf/settings.xml",
    "gradle.properties",
];

type Find = fn(&mut Finder);

/// Each toolchain, the programs that belong to it, and how to find it.
const TOOLCHAINS: [(Toolchain, &str, Find); 5] = [
    (Toolchain::Python, "python python3 pip pip3 pytest pyenv uv uvx", Finder::python),
    (Toolchain::Node, "node npm npx corepack yarn pnpm", Finder::node),
    (Toolchain::Rust, "cargo rustc rustup rustfmt", Finder::rust),
    (Toolchain::Go, "go gofmt", Finder::go),
    (Toolchain::Java, "java javac mvn gradle", Finder::java),
];

/// What the host has of the toolchains that are `wanted`.
pub fn find(wanted: &[Toolchain]) -> HostTools {
    let mut finder = Finder {
        home: std::env::home_dir().unwrap_or("/nonexistent".into()),
        tools: HostTools::default(),
    };
    for (toolchain, _, find) in TOOLCHAINS {
        if wanted.contains(&toolchain) || wanted.contains(&Toolchain::Auto) {
            find(&mut finder);
        }
    }
    finder.tools
}

/// How to get a program inside, if the host has it.
pub fn advice_on(program: &str) -> Option<String> {
    find_program(program).filter(|_| !program.contains('/'))?;
    let known =
        TOOLCHAINS.iter().find(|(_, programs, _)| programs.split(' ').any(|it| it == program));
    Some(match known {
        Some((toolchain, ..)) => format!("the host has it: create the sandbox with `--toolchain {toolchain}`"),
        None => "the host has it: create the sandbox with `--mount` for its folder, and add that to env.PATH".into(),
    })
}

struct Finder {
    home: PathBuf,
    tools: HostTools,
}

impl Finder {
    fn python(&mut self) {
        self.tools.path.extend([".venv/bin", "venv/bin"].map(PathBuf::from));
        if let Some(venv) =
            self.folder("VIRTUAL_ENV", None).filter(|it| it.join("pyvenv.cfg").exists())
        {
            self.installation(&venv);
        }
        if let Some(root) = self.folder("PYENV_ROOT", Some(".pyenv")) {
            self.show(&root, What::ReadOnly);
            self.set("PYENV_ROOT", &root);
            self.pass_on("PYENV_VERSION");
            for version in fs::read_dir(root.join("versions")).into_iter().flatten().flatten() {
                self.hide(&version.path().join("pip.conf"));
            }
            if find_program("python3").is_some_and(|it| it.starts_with(root.join("shims"))) {
                self.tools.path.extend([root.join("shims"), root.join("bin")]);
            }
        }
        self.program("python3", "include");

        for program in ["uv", "uvx"].into_iter().filter_map(find_program) {
            self.show(&program, What::ReadOnly);
            self.add_to_path(&program.with_file_name(""));
        }
        let pythons = self.xdg("XDG_DATA_HOME", ".local/share", "uv/python");
        if let Some(pythons) = self.folder("UV_PYTHON_INSTALL_DIR", pythons.to_str()) {
            self.show(&pythons, What::ReadOnly);
            self.set("UV_PYTHON_INSTALL_DIR", &pythons);
        }
        self.cache("PIP_CACHE_DIR", &self.xdg("XDG_CACHE_HOME", ".cache", "pip"));
        if self.cache("UV_CACHE_DIR", &self.xdg("XDG_CACHE_HOME", ".cache", "uv")).is_some() {
            // No hard link leads from one mount to another, and uv would warn of that.
            self.set("UV_LINK_MODE", "copy");
        }
    }

    fn node(&mut self) {
        // Only an interactive shell has nvm's on its `PATH`.
        if self.program("node", "lib/node_modules").is_none()
            && let Some(nvm) = self.folder("NVM_DIR", Some(".nvm"))
        {
            let number = |path: &PathBuf| -> Vec<u32> {
                let name = path.file_name().unwrap_or_default().to_string_lossy();
                name.split(['v', '.']).filter_map(|part| part.parse().ok()).collect()
            };
            let versions = fs::read_dir(nvm.join("versions/node")).into_iter().flatten().flatten();
            versions
                .map(|it| it.path())
                .max_by_key(number)
                .inspect(|newest| self.installation(newest));
        }
        if let Some(npm) = self.own_folder("npm_config_cache", ".npm", &["_cacache"]) {
            self.set("npm_config_cache", &npm);
        }
        self.cache("YARN_CACHE_FOLDER", &self.xdg("XDG_CACHE_HOME", ".cache", "yarn"));
    }

    fn rust(&mut self) {
        if let Some(rustup) = self.folder("RUSTUP_HOME", Some(".rustup")) {
            self.show(&rustup, What::ReadOnly);
            self.set("RUSTUP_HOME", &rustup);
            self.pass_on("RUSTUP_TOOLCHAIN");
        }
        if let Some(cargo) = self.own_folder("CARGO_HOME", ".cargo", &["bin", "registry", "git"]) {
            self.set("CARGO_HOME", &cargo);
            self.add_to_path(&cargo.join("bin"));
            let config = cargo.join("config.toml");
            if let Some(text) =
                fs::read_to_string(&config).ok().and_then(|text| cargo_sources(&text))
            {
                self.tools.shown.push(Shown { target: config, what: What::Text(text) });
            }
        }
        self.program("rustc", "lib/rustlib");
    }

    fn go(&mut self) {
        self.program("go", "pkg/tool");
        let first =
            std::env::var_os("GOPATH").and_then(|paths| std::env::split_paths(&paths).next());
        let gopath = first.filter(|path| path.is_absolute()).unwrap_or(self.home.join("go"));
        if let Some(modules) = self.cache("GOMODCACHE", &gopath.join("pkg/mod")) {
            // Clones, whose remotes may have logins.
            self.hide(&modules.join("cache/vcs"));
        }
        self.cache("GOCACHE", &self.xdg("XDG_CACHE_HOME", ".cache", "go-build"));
    }

    fn java(&mut self) {
        match self.folder("JAVA_HOME", None).filter(|it| it.join("release").exists()) {
            Some(jdk) => {
                self.installation(&jdk);
                self.set("JAVA_HOME", &jdk);
            }
            None => drop(self.program("java", "release")),
        }
        self.program("mvn", "boot");
        self.program("gradle", "lib/plugins");
        if let Some(maven) = self.own_folder("MAVEN_USER_HOME", ".m2", &["repository", "wrapper"]) {
            self.set("MAVEN_USER_HOME", &maven);
            // Maven takes a cached file only from the mirror that gave it, which the settings name with its
            // password. With another name for that record, it takes each as installed here.
            let untracked =
                "-Daether.enhancedLocalRepository.trackingFilename=_sandbox.repositories";
            self.set(
                "MAVEN_OPTS",
                format!("-Dmaven.repo.local={}/repository {untracked}", maven.display()),
            );
        }
        if let Some(gradle) =
            self.own_folder("GRADLE_USER_HOME", ".gradle", &["caches/modules-2", "wrapper"])
        {
            self.set("GRADLE_USER_HOME", &gradle);
        }
    }

    /// The folder that a variable names, or else `default` in the home folder, if it exists and is no wider than a
    /// program's own.
    fn folder(&self, variable: &str, default: Option<&str>) -> Option<PathBuf> {
        let named = std::env::var_os(variable).filter(|it| !it.is_empty()).map(PathBuf::from);
        let folder = named.or(default.map(|below| self.home.join(below)))?;
        (folder.is_absolute() && folder.is_dir() && self.is_narrow(&folder))
            .then(|| folder.components().collect())
    }

    /// `~/.local` looks like an installation, and has every program's data.
    fn is_narrow(&self, folder: &Path) -> bool {
        let real = |path: &Path| path.canonicalize().unwrap_or(path.into());
        [".local/share", ".cache", ".config"]
            .iter()
            .all(|shared| !real(&self.home).join(shared).starts_with(real(folder)))
    }

    fn xdg(&self, variable: &str, default: &str, name: &str) -> PathBuf {
        let base = std::env::var_os(variable).map(PathBuf::from).filter(|it| it.is_absolute());
        base.unwrap_or(self.home.join(default)).join(name)
    }

    /// Shows the installation that a program on `PATH` belongs to. That is the folder above its own, if it has `mark`.
    fn program(&mut self, name: &str, mark: &str) -> Option<()> {
        let real = find_program(name)?.canonicalize().ok()?;
        let top = real.parent().filter(|folder| folder.ends_with("bin"))?.parent()?;
        (top.join(mark).exists() && self.is_narrow(top)).then(|| self.installation(top))
    }

    fn installation(&mut self, top: &Path) {
        self.show(top, What::ReadOnly);
        // The system's own settings, in `/etc`, are out of sight already.
        if !top.join("conf").is_symlink() {
            SECRETS.iter().for_each(|secret| self.hide(&top.join(secret)));
        }
        self.add_to_path(&top.join("bin"));
    }

    fn cache(&mut self, variable: &str, default: &Path) -> Option<PathBuf> {
        let folder = self.folder(variable, default.to_str())?;
        self.show(&folder, What::Layered);
        self.set(variable, &folder);
        Some(folder)
    }

    /// Puts a folder of the sandbox's own in the place of a program's, and layers some of its parts in that.
    fn own_folder(&mut self, variable: &str, default: &str, parts: &[&str]) -> Option<PathBuf> {
        let folder = self.folder(variable, Some(default))?;
        self.tools.shown.push(Shown { target: folder.clone(), what: What::Scratch });
        for part in parts.iter().map(|part| folder.join(part)).filter(|part| part.is_dir()) {
            self.show(&part, What::Layered);
        }
        Some(folder)
    }

    fn show(&mut self, path: &Path, how: fn(PathBuf) -> What) {
        if self.tools.shown.iter().all(|shown| shown.target != path) {
            self.tools.shown.push(Shown { target: path.into(), what: how(path.into()) });
        }
    }

    fn hide(&mut self, path: &Path) {
        if path.symlink_metadata().is_ok_and(|it| !it.is_symlink()) {
            self.show(path, |_| What::Hidden);
        }
    }

    fn add_to_path(&mut self, folder: &Path) {
        if USUAL_PATH.split(':').all(|usual| folder != Path::new(usual))
            && self.tools.path.iter().all(|it| it != folder)
        {
            self.tools.path.push(folder.components().collect());
        }
    }

    fn set(&mut self, name: &str, value: impl AsRef<std::ffi::OsStr>) {
        self.tools.env.push((name.into(), value.as_ref().to_string_lossy().into()));
    }

    fn pass_on(&mut self, name: &str) {
        std::env::var_os(name).inspect(|value| self.set(name, value));
    }
}

/// Of cargo's settings, only where crates come from. The names in its cache depend on that.
fn cargo_sources(config: &str) -> Option<String> {
    const KEPT: [&str; 3] = ["index", "registry", "replace-with"];
    let mut config: toml::Table = config.parse().ok()?;
    config.retain(|key, _| ["source", "registries"].contains(&key));
    let sources = config.iter_mut().filter_map(|(_, all)| all.as_table_mut()).flatten();
    for source in sources.filter_map(|(_, source)| source.as_table_mut()) {
        source.retain(|key, _| KEPT.contains(&key));
        for (_, value) in source {
            if let Some(mut url) = value.as_str().and_then(|text| Url::parse(text).ok())
                && (url.password().is_some() || !url.username().is_empty() || url.query().is_some())
            {
                let _ = (url.set_password(None), url.set_username(""));
                url.set_query(None);
                *value = url.to_string().into();
            }
        }
    }
    toml::to_string(&config).ok()
}
