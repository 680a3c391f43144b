//! The command line over many days: names and prefixes, several sandboxes at once, `list`, and `logs`.

use crate::harness::*;

cases! {
    a_verb_takes_a_name_an_id_or_a_prefix,
    a_name_of_two_projects_needs_the_project,
    stop_and_destroy_take_several_and_go_on_after_a_failure,
    the_table_shows_what_is_not_destroyed_and_whether_it_has_changes,
    run_keeps_its_sandbox_when_asked,
    resume_detaches_and_warns_of_a_stop_that_was_not_clean,
    logs_prints_what_is_kept_and_follows_when_asked,
    diff_and_apply_take_paths_and_a_rollback_goes_to_the_start,
    a_rollback_to_the_start_warns_of_what_it_cannot_put_back,
    a_sync_warns_when_both_sides_have_new_commits,
    bash_completes_names_and_ids,
}

/// What the command shows on a terminal.
async fn on_terminal(t: &Fixture, args: &[&str]) -> Result<String> {
    let script =
        "exec python3 -c 'import pty, sys; pty.spawn(sys.argv[1:])' \"$SELF\" @sandboxer \"$@\"";
    t.shell(script).arg("sh").args(args).env("NO_COLOR", "1").succeed().await
}

/// The JSON of a command that must exit with 1.
async fn failure(t: &Fixture, verb: &str, args: &[&str]) -> Result<Value> {
    let (code, stdout, _) = t.cli(verb, args).finish().await?;
    assert_eq!(code, 1, "{stdout}");
    Ok(serde_json::from_str(&stdout)?)
}

async fn a_verb_takes_a_name_an_id_or_a_prefix(t: &Fixture) -> Result<()> {
    let created = t.cli("create", &["--name", "fix"]).json().await?;
    let id = created["sandbox_id"].as_str().unwrap();
    for typed in ["fix", id, &id[4..8], &id[..9]] {
        assert_eq!(t.cli("get", &[typed]).json().await?, created);
        assert_eq!(t.cli("exec", &[typed, "echo", "hi"]).succeed().await?, "hi\n");
    }
    let fork = t.cli("fork", &["fix", "--name", "try"]).json().await?;
    assert_eq!(json!([fork["name"], fork["parent"]]), json!(["try", id]));
    assert_eq!(failure(t, "create", &["--name", "fix"]).await?["error"]["code"], "already_exists");
    assert_eq!(failure(t, "get", &[&id[4..7]]).await?["error"]["code"], "sandbox_not_found");
    for verb in ["get", "destroy", "stop", "resume"] {
        assert!(failure(t, verb, &[""]).await?.to_string().contains("is empty"), "{verb}");
    }

    // Two ids that start alike are too rare to wait for.
    let twin = format!("{}{}", &id[..12], if id.ends_with('0') { "11111111" } else { "00000000" });
    std::fs::create_dir(t.broker.state_dir().join("sandboxes").join(&twin))?;
    let refusal = failure(t, "destroy", &[&id[4..8]]).await?.to_string();
    assert!(refusal.contains(id) && refusal.contains(&twin), "{refusal}");
    assert_eq!(t.broker.get(id).await?.state, State::Ready);
    Ok(())
}

async fn a_name_of_two_projects_needs_the_project(t: &Fixture) -> Result<()> {
    let ours = t.create().name("fix").await?;
    let theirs =
        t.create().name("fix").identity(sandboxer_core::Identity::new("user", "p")).await?;
    let refusal = failure(t, "destroy", &["fix"]).await?.to_string();
    assert!([&ours, &theirs].iter().all(|it| refusal.contains(it.id().as_str())), "{refusal}");
    t.cli("exec", &["fix", "touch", "ours"]).succeed().await?;
    ours.stat("ours").await?;
    t.cli("destroy", &["fix", "fix", "--project", "p"]).succeed().await?;
    assert_eq!(
        (ours.status().await?.state, theirs.status().await?.state),
        (State::Ready, State::Destroyed)
    );
    Ok(())
}

async fn stop_and_destroy_take_several_and_go_on_after_a_failure(t: &Fixture) -> Result<()> {
    t.create().name("a").await?;
    t.create().name("b").await?;
    for (verb, state) in [("stop", "stopped"), ("destroy", "destroyed")] {
        let all = failure(t, verb, &["a", "missing", "b"]).await?;
        let found = json!([all[0]["state"], all[1]["error"]["code"], all[2]["state"]]);
        assert_eq!(found, json!([state, "sandbox_not_found", state]));
    }
    assert_eq!(on_terminal(t, &["destroy", "a", "b"]).await?, "destroyed a\r\ndestroyed b\r\n");
    Ok(())
}

async fn the_table_shows_what_is_not_destroyed_and_whether_it_has_changes(
    t: &Fixture,
) -> Result<()> {
    let repo = t.folder("repo", "echo old >file").await?.canonicalize()?;
    let clean = t.create().name("clean").repo(&repo).await?;
    let edited = t.create().name("edited").repo(&repo).await?;
    let stopped = t.create().name("halted").repo(&repo).await?;
    edited.write_file("file", "new").await?;
    stopped.write_file("file", "new").await?;
    stopped.stop().await?;
    t.create().name("gone").await?.destroy().await?;
    let audit = t.broker.audit(clean.id()).await?.len();

    let table = on_terminal(t, &["list"]).await?;
    let ends = |line: &str| {
        let cells: Vec<_> = line.split_whitespace().collect();
        [&cells[..1], &cells[cells.len() - 2..]].concat().join(" ")
    };
    let expected =
        ["clean no", "edited yes", "halted yes"].map(|row| format!("{row} {}", repo.display()));
    assert_eq!(table.lines().skip(1).map(ends).collect::<Vec<_>>(), expected, "{table}");
    assert_eq!(t.broker.audit(clean.id()).await?.len(), audit);
    assert_eq!(stopped.status().await?.state, State::Stopped);
    for args in [&["list", "--all"][..], &["list", "--state", "destroyed"]] {
        assert!(on_terminal(t, args).await?.contains("gone"));
    }
    assert_eq!(t.cli("list", &[]).json().await?[3]["state"], "destroyed");
    Ok(())
}

async fn run_keeps_its_sandbox_when_asked(t: &Fixture) -> Result<()> {
    let mut run = t.cli("run", &["--keep", "--name", "kept", "sh", "-c", "echo hi >file; exit 3"]);
    let (code, _, stderr) = run.finish().await?;
    assert!(code == 3 && stderr.contains("sandboxer destroy kept"), "{stderr}");
    assert_eq!(t.cli("exec", &["kept", "cat", "file"]).succeed().await?, "hi\n");
    Ok(())
}

async fn resume_detaches_and_warns_of_a_stop_that_was_not_clean(t: &Fixture) -> Result<()> {
    let sandbox = t.create().name("fix").await?;
    let resume = async || {
        let (code, stdout, stderr) = t.cli("resume", &["fix", "--ttl", "1h"]).finish().await?;
        assert_eq!(code, 0, "{stdout}");
        t.cli("exec", &["fix", "true"]).succeed().await.map(|_| stderr)
    };
    sandbox.stop().await?;
    assert_eq!(resume().await?, "");

    let guest = sandbox.status().await?.reachability.pid.unwrap();
    t.shell(&format!("kill -9 {guest}")).succeed().await?;
    eventually("it has stopped", async || Ok(sandbox.status().await?.state == State::Stopped))
        .await?;
    assert!(resume().await?.contains("the last stop of fix was not clean"));
    let again = resume().await?;
    assert!(again.contains("was running") && !again.contains("not clean"), "{again}");
    Ok(())
}

async fn logs_prints_what_is_kept_and_follows_when_asked(t: &Fixture) -> Result<()> {
    let sandbox = t.create().name("fix").await?;
    let process =
        sandbox.spawn(["sh", "-c", "echo e >&2; echo one; read line; echo two; exit 3"]).await?;
    let so_far = (0, "one\n".to_owned(), "e\n".to_owned());
    eventually("both lines are shown", async || {
        Ok(t.cli("logs", &["fix", process.id()]).finish().await? == so_far)
    })
    .await?;

    assert_eq!(t.cli("logs", &["fix"]).finish().await?, so_far);

    let mut follow = t.cli("logs", &["fix", process.id(), "-f"]);
    let mut follow =
        follow.stdout(std::process::Stdio::piped()).stderr(std::process::Stdio::null()).spawn()?;
    tokio::io::AsyncReadExt::read_exact(follow.stdout.as_mut().unwrap(), &mut [0; 4]).await?;
    process.write("\n").await?;
    let rest = follow.wait_with_output().await?;
    assert_eq!((rest.status.code(), &rest.stdout[..]), (Some(0), &b"two\n"[..]));

    let flood = sandbox.spawn(["yes"]).await?;
    flood.read().await?;
    // With no id, it takes the latest.
    assert!(t.cli("logs", &["fix"]).succeed().await?.contains("y\ny\n"));
    Ok(())
}

async fn diff_and_apply_take_paths_and_a_rollback_goes_to_the_start(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", "seq 9 >a; seq 9 >b").await?;
    let sandbox = t.create().name("fix").repo(&repo).await?;
    sh(&sandbox, "sed -i s/1/one/ a b").await?;
    let patch = t.cli("diff", &["fix", "--", "a"]).succeed().await?;
    assert!(patch.contains("+++ b/a") && !patch.contains("+++ b/b"), "{patch}");

    t.folder("repo", "sed -i s/9/nine/ a").await?;
    assert_eq!(failure(t, "apply", &["fix"]).await?["error"]["code"], "conflict");
    let report = t.cli("apply", &["fix", "--merge", "--path", "a"]).json().await?;
    assert_eq!(report["merged"], json!(["a"]));
    assert_eq!(t.shell("grep -h '[a-z]' repo/a repo/b").succeed().await?, "one\nnine\n");

    let replaced = t.cli("rollback", &["fix", "--start"]).json().await?["replaced"].take();
    assert!(sandbox.read_text("b").await?.starts_with("1\n"));
    t.cli("rollback", &["fix", replaced.as_str().unwrap()]).succeed().await?;
    assert!(sandbox.read_text("b").await?.starts_with("one\n"));
    for args in [&["fix"][..], &["fix", "label", "--start"]] {
        assert_eq!(t.cli("rollback", args).finish().await?.0, 2);
    }
    Ok(())
}

async fn a_rollback_to_the_start_warns_of_what_it_cannot_put_back(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", "echo '*.log' >.gitignore; echo old >build.log").await?;
    let sandbox = t.create().name("fix").repo(&repo).await?;
    sandbox.write_file("build.log", "changed").await?;
    let (code, _, stderr) = t.cli("rollback", &["fix", "--start"]).finish().await?;
    assert!(code == 0 && stderr.starts_with("sandboxer: warning: \"build.log\""), "{stderr}");
    Ok(())
}

async fn a_sync_warns_when_both_sides_have_new_commits(t: &Fixture) -> Result<()> {
    let commit = |message| format!("git commit -q --allow-empty -m {message}");
    let repo = t.folder("repo", &format!("git init -qb main; {}", commit("first"))).await?;
    let sandbox = t.create().name("fix").repo(&repo).await?;
    t.folder("repo", &commit("second")).await?;
    assert_eq!(t.cli("sync", &["fix"]).finish().await?.2, "");
    sh(&sandbox, &commit("inside")).await?;
    t.folder("repo", &commit("outside")).await?;
    let (code, _, stderr) = t.cli("sync", &["fix"]).finish().await?;
    assert!(code == 0 && stderr.contains("both sides have new commits on \"main\""), "{stderr}");
    Ok(())
}

async fn bash_completes_names_and_ids(t: &Fixture) -> Result<()> {
    let named = t.create().name("fix").await?;
    t.create().name("finished").await?.destroy().await?;
    t.folder(
        "bin",
        "printf '#!/bin/sh\\nexec \"$SELF\" @sandboxer \"$@\"' >sandboxer; chmod +x sandboxer",
    )
    .await?;
    let script = r#"PATH=$PWD/bin:$PATH exec bash -c '
        . <(sandboxer completions bash)
        COMP_WORDS=(sandboxer "$@") COMP_CWORD=$# COMP_TYPE=9
        function=$(complete -p sandboxer | sed "s/.*-F //; s/ .*//")
        $function sandboxer "${@: -1}"
        echo ${COMPREPLY[@]}' bash "$@""#;
    for (words, expected) in [
        (&["d"][..], "destroy diff down doctor"),
        (&["exec", "f"], "fix"),
        (&["destroy", "other", "f"], "fix"),
        (&["resume", "sbx-"], named.id().as_str()),
        (&["--state-dir", "elsewhere", "get", "f"], ""),
    ] {
        assert_eq!(
            t.shell(script).arg("sh").args(words).succeed().await?.trim(),
            expected,
            "{words:?}"
        );
    }
    Ok(())
}
