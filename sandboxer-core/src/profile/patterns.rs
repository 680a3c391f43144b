//! The patterns of `workspace.exclude` and `workspace.include`.

use ignore::gitignore::{Gitignore, GitignoreBuilder};

/// Gitignore patterns, in which a leading `./` means the top of the repo, as it does in a path.
pub fn excludes(patterns: &[String]) -> Result<Gitignore, ignore::Error> {
    if patterns.is_empty() {
        return Ok(Gitignore::empty());
    }
    let mut builder = GitignoreBuilder::new(".");
    for pattern in patterns {
        builder.add_line(None, &normalise(pattern)?)?;
    }
    builder.build()
}

/// Drops the `.` and empty steps of a path, which git takes for names that no file has.
fn normalise(pattern: &str) -> Result<String, ignore::Error> {
    let (sign, path) = match pattern.strip_prefix('!') {
        Some(path) => ("!", path),
        None => ("", pattern),
    };
    let names: Vec<_> = path.split('/').filter(|name| !matches!(*name, "" | ".")).collect();
    if names.contains(&"..") || path.starts_with("~/") || names.is_empty() && !path.is_empty() {
        return Err(ignore::Error::Glob {
            glob: Some(pattern.into()),
            err: "it can match nothing; write a path below the repo, such as \"./build\"".into(),
        });
    }
    let start = if path.starts_with('/') || path.starts_with("./") { "/" } else { "" };
    let end = if path.ends_with('/') || path.ends_with("/.") { "/" } else { "" };
    Ok(format!("{sign}{start}{}{end}", names.join("/")))
}

#[test]
fn a_pattern_may_be_written_as_a_path() {
    for (pattern, meant) in [
        ("./.env", "/.env"),
        ("!./a//b/./c/", "!/a/b/c/"),
        ("**/*.log", "**/*.log"),
        ("build/", "build/"),
        ("", ""),
    ] {
        assert_eq!(normalise(pattern).unwrap(), meant);
    }
    for pattern in ["../x", "a/../b", "~/x", ".", "./"] {
        assert!(normalise(pattern).is_err(), "{pattern}");
    }
}
