//! Git in the copy of a linked worktree, a submodule, a subfolder and a repo with LFS; and git's own formats.

use std::path::{Path, PathBuf};

use super::applying::{REPO, at_home};
use super::changes::summary;
use super::git_rounds::git;
use crate::harness::*;

cases! {
    a_linked_worktree_gets_a_repository_of_its_own,
    a_submodule_as_the_repo_gets_a_repository_of_its_own,
    a_subfolder_shows_nothing_of_the_rest,
    a_subfolders_commits_go_round_through_the_enclosing_repository,
    a_merge_in_a_subfolder_takes_back_nothing_outside_it,
    a_submodule_in_a_subfolder_of_a_sha256_repository_works,
    an_ignored_folder_is_a_project_of_its_own,
    a_frozen_copy_is_not_reused_after_a_commit_elsewhere: Layers,
    lfs_content_is_committed_as_a_pointer_and_fetched,
    commits_have_the_author_of_the_source_and_no_other_setting,
    git_applies_a_binary_patch_in_a_sha256_repository,
    git_applies_the_patch_of_a_file_with_an_encoding,
    odd_ignore_rules_are_read_as_git_reads_them,
    a_link_is_pushed_as_a_link_unless_its_contents_are_named,
}

/// A monorepo, in which `apps/web` is the subfolder.
const MONOREPO: &str = "git init -qb main; mkdir -p apps/web apps/other; echo s3cret >apps/other/file
    echo old >apps/web/file; echo old >apps/web/second; printf '*.log\\n/apps/*/dist/\\n/apps/other/x\\n' >.gitignore
    echo 'apps/web/*.bat eol=crlf' >.gitattributes; git add .; git commit -qm 'hush hush'";

/// The names and contents of all files in the scratch folder's `name`.
async fn contents_of(t: &Fixture, name: &str) -> Result<String> {
    t.shell(&format!("find {name} -type f -exec cksum {{}} + | sort")).succeed().await
}

/// Commits inside and fetches that; then merges it in `folder`, commits there, and syncs.
async fn go_round(t: &Fixture, sandbox: &Sandbox, folder: &str) -> Result<()> {
    git(sandbox, "echo inside >made; git add made; git commit -qm inside").await?;
    let fetched = sandbox.fetch().await?;
    assert_eq!(fetched.omitted, Vec::<PathBuf>::new());
    let script = format!(
        "cd {folder}; git merge -q --ff-only {}; cat made; echo host >file; git commit -qam host; git fsck --no-dangling",
        fetched.refs[0]
    );
    assert_eq!(t.shell(&script).succeed().await?, "inside\n");
    assert_eq!(sandbox.sync().await?.omitted, Vec::<PathBuf>::new());
    let look = "git status --short; git show HEAD:file; git log -1 --format=%s HEAD^";
    assert_eq!(git(sandbox, look).await?, "host\ninside\n");
    Ok(())
}

async fn a_linked_worktree_gets_a_repository_of_its_own(t: &Fixture) -> Result<()> {
    t.folder("lib", REPO).await?;
    let script = "allow='-c protocol.file.allow=always'
        git $allow submodule -q add ../lib lib; git commit -qm lib; git gc -q
        git remote add origin https://me:s3cret@example.invalid/x; git worktree add -q ../linked
        cd ../linked; git $allow submodule -q update --init; git -C lib config http.extraheader s3cret
        echo staged >test/file; git add test/file";
    t.folder("repo", &format!("{REPO}; {script}")).await?;
    let before = contents_of(t, "repo linked").await?;
    let sandbox = t.create().repo(t.path("linked")).await?;
    let status = sandbox.status().await?;
    assert!(!status.warnings.iter().any(|it| it.contains("git")), "{:?}", status.warnings);
    assert_eq!(status.withheld, [".git/config", "lib/.git/config"]);
    let look = "git status --short --branch; git worktree list | wc -l; git -C lib log --format=%s
        ! grep -r s3cret .; git branch scratch; git branch -qD scratch";
    assert_eq!(git(&sandbox, look).await?, "## linked\nM  test/file\n1\nfirst\n");
    assert_eq!(contents_of(t, "repo linked").await?, before);
    go_round(t, &sandbox, "linked").await?;

    git(&sandbox, "git -C lib commit -q --allow-empty -m nested").await?;
    let brought = sandbox.fetch().await?.refs.remove(0);
    let subject = at_home(t, &format!("git -C ../linked/lib log -1 --format=%s {brought}")).await?;
    assert_eq!(subject, "nested\n");
    Ok(())
}

async fn a_submodule_as_the_repo_gets_a_repository_of_its_own(t: &Fixture) -> Result<()> {
    t.folder("lib", REPO).await?;
    let add = "git -c protocol.file.allow=always submodule -q add ../lib lib";
    let repo = t.folder("repo", &format!("{REPO}; {add}")).await?;
    let before = contents_of(t, "repo").await?;
    let sandbox = t.create().repo(repo.join("lib")).await?;
    assert_eq!(git(&sandbox, "git status --short; git tag t; git tag -d t >/dev/null").await?, "");
    assert_eq!(contents_of(t, "repo").await?, before);
    go_round(t, &sandbox, "repo/lib").await
}

async fn a_subfolder_shows_nothing_of_the_rest(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", &format!("{MONOREPO}; echo edited >apps/web/second")).await?;
    let before = contents_of(t, "repo").await?;
    let sandbox = t.create().repo(repo.join("apps/web")).await?;
    let look =
        "mkdir dist; touch dist/x a.log x; git status --short --branch; git check-attr eol a.bat";
    assert_eq!(git(&sandbox, look).await?, "## main\n M second\n?? x\na.bat: eol: crlf\n");
    let all =
        git(&sandbox, "git cat-file --batch-all-objects --batch; cat .git/info/exclude").await?;
    assert!(!["s3cret", "hush", "other"].iter().any(|word| all.contains(word)), "{all}");
    assert_eq!(contents_of(t, "repo").await?, before);

    let bare =
        t.create().repo(repo.join("apps/web")).set("workspace.exclude", r#"[".git"]"#).await?;
    assert_eq!(sh(&bare, "ls -A").await?, "file\nsecond\n");
    Ok(())
}

async fn a_subfolders_commits_go_round_through_the_enclosing_repository(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", MONOREPO).await?;
    let sandbox = t.create().repo(repo.join("apps/web")).await?;
    go_round(t, &sandbox, "repo/apps/web").await?;
    assert_eq!(sandbox.diff().await?.branches, []);

    git(&sandbox, "git mv second third; git commit -qm again").await?;
    let brought = sandbox.diff().await?.apply_to_source().await?.refs.remove(0);
    let look = format!("git log --format=%s {brought}; git diff --name-status main {brought}");
    let expected = "again\nhost\ninside\nhush hush\nR100\tapps/web/second\tapps/web/third\n";
    assert_eq!(at_home(t, &look).await?, expected);

    let first =
        at_home(t, &format!("git rev-parse {brought}; git update-ref -d {brought}")).await?;
    sandbox.fetch().await?;
    assert_eq!(at_home(t, &format!("git rev-parse {brought}")).await?, first);
    Ok(())
}

async fn a_merge_in_a_subfolder_takes_back_nothing_outside_it(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", MONOREPO).await?;
    let sandbox = t.create().repo(repo.join("apps/web")).await?;
    git(&sandbox, "echo inside >file; git commit -qam inside").await?;
    at_home(t, "echo host | tee apps/web/second >apps/other/file; git commit -qam host").await?;
    sandbox.sync().await?;
    git(&sandbox, "git reset -q --hard; git merge -q --no-edit host/main").await?;
    let brought = sandbox.fetch().await?.refs.remove(0);
    let look = format!("git merge -q --ff-only {brought}; cat apps/other/file apps/web/*");
    assert_eq!(at_home(t, &look).await?, "host\ninside\nhost\n");
    Ok(())
}

async fn a_submodule_in_a_subfolder_of_a_sha256_repository_works(t: &Fixture) -> Result<()> {
    let sha256 = "export GIT_DEFAULT_HASH=sha256";
    t.folder("lib", &format!("{sha256}; {REPO}")).await?;
    let add = "git -c protocol.file.allow=always submodule -q add ../lib apps/web/lib; git commit -qm lib";
    let repo = t.folder("repo", &format!("{sha256}; {MONOREPO}; {add}")).await?;
    let sandbox = t.create().repo(repo.join("apps/web")).await?;
    go_round(t, &sandbox, "repo/apps/web").await?;
    git(&sandbox, "git -C lib commit -q --allow-empty -m nested").await?;
    let brought = sandbox.fetch().await?.refs.remove(0);
    let subject = at_home(t, &format!("git -C apps/web/lib log -1 --format=%s {brought}")).await?;
    assert_eq!(subject, "nested\n");
    Ok(())
}

async fn an_ignored_folder_is_a_project_of_its_own(t: &Fixture) -> Result<()> {
    let script =
        "mkdir apps/web/dist; touch apps/web/dist/x; git add -f apps/web/dist; git commit -qm x";
    let repo = t.folder("repo", &format!("{MONOREPO}; {script}")).await?;
    let sandbox = t.create().repo(repo.join("apps/web/dist")).await?;
    assert_eq!(sh(&sandbox, "ls -A").await?, "x\n");
    git(&sandbox, "git init -q; git add .; git commit -qm own").await?;
    assert_eq!(sandbox.fetch().await?.omitted, [Path::new(".git")]);
    Ok(())
}

async fn a_frozen_copy_is_not_reused_after_a_commit_elsewhere(t: &Fixture) -> Result<()> {
    t.folder("repo", &format!("{MONOREPO}; git worktree add -q ../linked; sleep 0.1")).await?;
    for (source, top) in [("linked", "linked"), ("repo/apps/web", "repo")] {
        let create = || t.create().repo(t.path(source)).set("workspace.mode", "layered");
        let first = git(&create().await?, "git rev-parse HEAD").await?;
        t.shell(&format!("git -C {top} commit -q --allow-empty -m more; sleep 0.1"))
            .succeed()
            .await?;
        assert_ne!(git(&create().await?, "git rev-parse HEAD").await?, first);
    }
    Ok(())
}

/// Runs `script` in the repo, with the scratch folder's `global` as all of git's global config.
async fn with_global_config(t: &Fixture, script: &str) -> Result<String> {
    at_home(t, &format!("export GIT_CONFIG_GLOBAL=$PWD/../global GIT_CONFIG_NOSYSTEM=1; {script}"))
        .await
}

/// A sandbox on the repo, created with that config.
async fn create_with_global_config(t: &Fixture) -> Result<Sandbox> {
    let earlier = t.leftovers();
    let mut create = t.cli("create", &["--repo", "repo"]);
    create.env("GIT_CONFIG_GLOBAL", t.path("global")).env("GIT_CONFIG_NOSYSTEM", "1");
    create.env_remove("GIT_AUTHOR_NAME").succeed().await?;
    let id = t.leftovers().into_iter().find(|id| !earlier.contains(id)).context("no sandbox")?;
    Ok(t.broker.attach(id, Default::default())?)
}

async fn lfs_content_is_committed_as_a_pointer_and_fetched(t: &Fixture) -> Result<()> {
    t.folder("repo", REPO).await?;
    let script = "git lfs install >/dev/null; git lfs track '*.bin' >/dev/null; echo old >old.bin
        git add .; git commit -qm lfs";
    with_global_config(t, script).await?;
    let sandbox = create_with_global_config(t).await?;
    let commit = "export GIT_CONFIG_NOSYSTEM=1; echo large >new.bin; git add .; git commit -qm new";
    if !sandbox.exec(["git", "lfs", "version"]).await?.ok() {
        assert!(git(&sandbox, commit).await.is_err(), "the contents were committed");
        return Ok(());
    }
    git(&sandbox, commit).await?;
    let brought = sandbox.fetch().await?.refs.remove(0);
    let script = format!(
        "git merge -q {brought}; git show HEAD:new.bin | head -c 7; cat new.bin; git show --name-only --format="
    );
    assert_eq!(with_global_config(t, &script).await?, "versionlarge\nnew.bin\n");
    Ok(())
}

async fn commits_have_the_author_of_the_source_and_no_other_setting(t: &Fixture) -> Result<()> {
    t.folder("repo", REPO).await?;
    let plain = r#"git config --global user.name 'Ann "A" O#Neil'; git config --global user.email ann@home
        git config --global alias.hush status"#;
    let included = r#"git config -f ../work user.email ann@work; git config --global "includeIf.gitdir:$PWD/.path" work"#;
    for (settings, email) in [(plain, "ann@home"), (included, "ann@work")] {
        with_global_config(t, settings).await?;
        let script = "git commit -q --allow-empty -m x; git log -1 --format='%an %ae %ce'; ! git config alias.hush";
        let author = sh(&create_with_global_config(t).await?, script).await?;
        assert_eq!(author, format!("Ann \"A\" O#Neil {email} {email}\n"));
    }
    Ok(())
}

/// Changes a sandbox on the repo by `script`, and has the host's git apply the patch. Both must then be alike.
async fn patch_with_git(t: &Fixture, script: &str) -> Result<()> {
    let sandbox = t.create().repo(t.path("repo")).await?;
    sh(&sandbox, script).await?;
    std::fs::write(t.path("patch"), sandbox.diff().await?.patch()?)?;
    assert_eq!(at_home(t, "git apply ../patch; cksum *").await?, sh(&sandbox, "cksum *").await?);
    Ok(())
}

async fn git_applies_a_binary_patch_in_a_sha256_repository(t: &Fixture) -> Result<()> {
    let script = r"git init -q --object-format=sha256; printf 'a\0' | tee changed >gone; git add .; git commit -qm first";
    t.folder("repo", script).await?;
    patch_with_git(t, r"printf 'b\0' | tee changed >new; rm gone").await
}

async fn git_applies_the_patch_of_a_file_with_an_encoding(t: &Fixture) -> Result<()> {
    let script = r"git init -q; for pair in wide:UTF-16LE-BOM big:UTF-32BE latin:ISO-8859-1 jis:SHIFT-JIS
        do echo *.${pair%:*} working-tree-encoding=${pair#*:}; done >.gitattributes
        printf '\377\376a\0\n\0' >a.wide; printf '\0\0\0a\0\0\0\n' >a.big; printf '\351\n' >a.latin
        printf '\202\240\n' >a.jis; git add .; git commit -qm first";
    t.folder("repo", script).await?;
    let script = r"printf '\351\0\n\0' >>a.wide; cp a.wide new.wide; printf '\0\0\0b' >>a.big
        printf '\200\n' >>a.latin; printf '\202\242\n' >>a.jis";
    patch_with_git(t, script).await
}

async fn odd_ignore_rules_are_read_as_git_reads_them(t: &Fixture) -> Result<()> {
    let script = r"git init -q; printf '%s\n' 'a[' '***/z' '[\]]y' '[[:digit:]-]d' '[\!a-c]e' '[^^]f' 'g***h' 'i\' >.gitignore
        git add .; git commit -qm first";
    let sandbox = t.create().repo(t.folder("repo", script).await?).await?;
    let script = r"mkdir -p x/y; touch 'a[' z x/z x/y/z ']y' '\]y' 1d ./-d ad '!e' be de ^f af gxh 'i\' i
        git ls-files -z --others --exclude-standard";
    let untracked = sh(&sandbox, script).await?;
    let diff = sandbox.diff().await?;
    let added: String = diff.changes.iter().map(|it| format!("{}\0", it.path.display())).collect();
    assert_eq!(added, untracked, "{:?}", summary(&diff));
    Ok(())
}

async fn a_link_is_pushed_as_a_link_unless_its_contents_are_named(t: &Fixture) -> Result<()> {
    let from = t
        .folder(
            "from",
            "mkdir folder; echo in >folder/file; ln -s folder link; ln -s nowhere dangling",
        )
        .await?;
    let sandbox = t.create().await?;
    sh(&sandbox, "echo old >replaced").await?;
    sandbox.upload(from.join("link"), "new/link").await?;
    sandbox.upload(from.join("dangling"), "replaced").await?;
    sandbox.upload(from.join("link/."), "contents").await?;
    let look = "readlink new/link replaced; test ! -L contents && cat contents/file";
    assert_eq!(sh(&sandbox, look).await?, "folder\nnowhere\nin\n");
    fails(sandbox.upload(from.join("link"), ".").await, ErrorCode::InvalidRequest);
    Ok(())
}
