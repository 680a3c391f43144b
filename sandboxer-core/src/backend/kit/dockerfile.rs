//! What an engine's builder would do with a Dockerfile in spite of its flags.

/// The first step of a Dockerfile that the builder would give a network whatever it is told.
///
/// Builders differ over escapes and here-documents, so any line is taken for the start of a step.
pub fn step_with_own_network(dockerfile: &str) -> Option<String> {
    let dockerfile = dockerfile.trim_start_matches('\u{feff}');
    if let Some(line) = dockerfile.lines().find(|line| names_another_frontend(line)) {
        return Some(line.trim().into());
    }
    let mut joined = String::new();
    let mut starts = Vec::new();
    for line in dockerfile.lines().map(str::trim_end) {
        if line.is_empty() || line.trim_start().starts_with('#') {
            continue;
        }
        starts.push(joined.len());
        match line.strip_suffix(['\\', '`']) {
            Some(continued) => joined.push_str(continued),
            None => joined.extend([line, "\n"]),
        }
    }
    let mut steps = starts.into_iter().filter_map(|start| joined[start..].lines().next());
    steps.find(|step| has_own_network(step)).map(|step| step.trim().chars().take(80).collect())
}

/// A frontend is a program, and chooses each step's network.
fn names_another_frontend(line: &str) -> bool {
    let line = line.split_whitespace().collect::<String>().to_lowercase();
    let directive = line.strip_prefix("#syntax=").or(line.strip_prefix("//syntax="));
    let is_dockers = |image: &str| {
        let rest = image.trim_start_matches("docker.io/").strip_prefix("docker/dockerfile");
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with([':', '@']))
    };
    directive.is_some_and(|image| !is_dockers(image))
}

fn has_own_network(step: &str) -> bool {
    let mut words = step.split_whitespace().skip_while(|word| word.eq_ignore_ascii_case("onbuild"));
    let is_flag = |word: &&str| word.starts_with("--");
    match words.next().unwrap_or_default().to_uppercase().as_str() {
        // The engine itself fetches an address. A variable or an escape could hide one.
        "ADD" => {
            let mut paths: Vec<_> =
                words.skip_while(is_flag).flat_map(|word| word.split(',')).collect();
            paths.retain(|path| !matches!(*path, "" | "]"));
            paths.pop();
            paths.iter().any(|source| source.contains([':', '$', '\\']))
        }
        "RUN" => words.take_while(is_flag).any(|flag| {
            let is_mount = flag.starts_with("--mount=") && !flag.contains(['"', '\'', '\\']);
            !is_mount && flag != "--network=none"
        }),
        _ => false,
    }
}

#[test]
fn only_steps_that_bring_their_own_network_are_found() {
    for step in [
        "ADD http://example.invalid/x /x",
        "add --chmod=1 [\"git@example.invalid:x\",\"/x\"]",
        "ADD $ADDRESS /x",
        "A\\\n# a comment\nDD http://example.invalid/x /x",
        "RUN true \\\nADD http://example.invalid/x /x",
        "ONBUILD RUN --mount=type=tmpfs,target=/t --network=host true",
        "# Syntax = example.invalid/frontend",
    ] {
        assert!(step_with_own_network(&format!("FROM a\n{step}\n")).is_some(), "{step}");
    }
    let ordinary = "# syntax=docker/dockerfile:1\nFROM a\nADD --chown=1:1 app.tar $HOME\n\
        RUN --mount=type=cache,target=/c make \\\n  --network=x http://example.invalid\n";
    assert_eq!(step_with_own_network(ordinary), None);
}
