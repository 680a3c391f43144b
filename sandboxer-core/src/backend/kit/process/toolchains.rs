//! Finding the caller's toolchains.
//!
//! Each is shown where it is on the host, since its scripts and its caches hold that path. A folder such as `~/.cargo`
//! or `~/.m2` is never shown whole: only the parts that are named here, so the tokens beside them stay behind.

mod cargo;
mod finder;

use std::fs;
use std::path::{Path, PathBuf};

use finder::Finder;
pub use finder::is_narrow;

use crate::host::find_program;
use crate::profile::Toolchain;
use crate::state::{HostTools, What};

/// The parts of an installation that hold its programs. Its settings lie beside them.
const USUAL_PARTS: &[&str] =
    &["bin", "include", "lib", "lib64", "libexec", "share", "ssl", "pyvenv.cfg"];
const WHOLE: &[&str] = &[""];

/// Where one of pyenv's versions, which may be a conda, keeps logins.
const PYTHON_SETTINGS: [&str; 8] =
    ["pip.conf", ".condarc", ".mambarc", "condarc", "condarc.d", "conda-meta", "etc", "pkgs"];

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
    finder.finish()
}

/// How to get a program inside, if the host has it.
pub fn advice_on(program: &str, wanted: &[Toolchain]) -> Option<String> {
    find_program(program).filter(|_| !program.contains('/'))?;
    let known =
        TOOLCHAINS.iter().find(|(_, programs, _)| programs.split(' ').any(|it| it == program));
    let is_off = |toolchain| !wanted.contains(toolchain) && !wanted.contains(&Toolchain::Auto);
    Some(match known.filter(|(toolchain, ..)| is_off(toolchain)) {
        Some((toolchain, ..)) => format!("the host has it: create the sandbox with `--toolchain {toolchain}`"),
        None => "the host has it: create the sandbox with `--mount` for its folder, and add that to env.PATH".into(),
    })
}

fn entries_of(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

impl Finder {
    fn python(&mut self) {
        self.tools.path.extend([".venv/bin", "venv/bin"].map(PathBuf::from));
        if let Some(venv) =
            self.folder("VIRTUAL_ENV", None).filter(|it| it.join("pyvenv.cfg").exists())
        {
            self.installation(&venv, USUAL_PARTS);
        }
        if let Some(root) = self.folder("PYENV_ROOT", Some(".pyenv")) {
            let parts = ["bin", "libexec", "plugins", "pyenv.d", "shims", "version"];
            self.show_parts(&root, &parts, What::ReadOnly);
            self.set("PYENV_ROOT", &root);
            self.pass_on("PYENV_VERSION");
            self.pyenv_versions(&root.join("versions"));
            if find_program("python3").is_some_and(|it| it.starts_with(root.join("shims"))) {
                self.tools.path.extend([root.join("shims"), root.join("bin")]);
            }
        }
        self.program("python3", "include", USUAL_PARTS);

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

    /// Shows each version part by part. A mask on one of its settings would lift when the host replaces that file.
    fn pyenv_versions(&mut self, folder: &Path) {
        for version in entries_of(folder) {
            if let Ok(destination) = version.read_link() {
                self.add(&version, What::Link(destination));
                continue;
            }
            for part in entries_of(&version) {
                match part.read_link() {
                    _ if PYTHON_SETTINGS.iter().any(|name| part.ends_with(name)) => {}
                    Ok(destination) => self.add(&part, What::Link(destination)),
                    Err(_) if part.ends_with("envs") => self.pyenv_versions(&part),
                    Err(_) => self.show(&part, What::ReadOnly),
                }
            }
        }
    }

    fn node(&mut self) {
        // Only an interactive shell has nvm's on its `PATH`.
        if self.program("node", "lib/node_modules", USUAL_PARTS).is_none()
            && let Some(nvm) = self.folder("NVM_DIR", Some(".nvm"))
        {
            let number = |path: &PathBuf| -> Vec<u32> {
                let name = path.file_name().unwrap_or_default().to_string_lossy();
                name.split(['v', '.']).filter_map(|part| part.parse().ok()).collect()
            };
            let versions = entries_of(&nvm.join("versions/node")).filter(|it| it.is_dir());
            if let Some(newest) = versions.max_by_key(number) {
                self.installation(&newest, USUAL_PARTS);
            }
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
            let config = ["config", "config.toml"]
                .iter()
                .find_map(|name| fs::read_to_string(cargo.join(name)).ok());
            if let Some(text) = config.as_deref().and_then(cargo::sources) {
                self.add(&cargo.join("config.toml"), What::Text(text));
            }
        }
        self.program("rustc", "lib/rustlib", USUAL_PARTS);
    }

    fn go(&mut self) {
        self.program("go", "pkg/tool", WHOLE);
        let first =
            std::env::var_os("GOPATH").and_then(|paths| std::env::split_paths(&paths).next());
        let gopath = first.filter(|path| path.is_absolute()).unwrap_or(self.home.join("go"));
        if let Some(modules) = self.cache("GOMODCACHE", &gopath.join("pkg/mod")) {
            // Clones, whose remotes may have logins.
            self.add(&modules.join("cache/vcs"), What::Scratch);
        }
        self.cache("GOCACHE", &self.xdg("XDG_CACHE_HOME", ".cache", "go-build"));
    }

    fn java(&mut self) {
        match self.folder("JAVA_HOME", None).filter(|it| it.join("release").exists()) {
            Some(jdk) => {
                self.installation(&jdk, WHOLE);
                self.set("JAVA_HOME", &jdk);
            }
            None => drop(self.program("java", "release", WHOLE)),
        }
        self.program("mvn", "boot", &["bin", "boot", "conf/logging", "lib"]);
        self.program("gradle", "lib/plugins", &["bin", "lib"]);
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
}
