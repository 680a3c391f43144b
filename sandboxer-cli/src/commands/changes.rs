//! `diff`, `apply`, `fetch`, `sync` and `undo`.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};

use clap::{Args, Subcommand, ValueHint};
use sandboxer_core::embed::WithOptions;
use sandboxer_core::options::{ApplyOptions, DiffOptions};
use sandboxer_core::{ApplyReport, Branch, Change, Diff, Result, Sandbox, SyncReport};

use super::Context;
use super::target::Target;
use crate::terminal::output::{self, is_broken_pipe};
use crate::terminal::patch::{self, Painter};
use crate::terminal::table;

const NAMED_OMISSIONS: usize = 5;

#[derive(Subcommand)]
pub enum Verb {
    /// Print what has changed in the workspace, as a patch for `git apply`
    Diff {
        #[command(flatten)]
        diff: DiffArgs,
        /// Only say how much has changed in each file
        #[arg(long, conflicts_with = "json")]
        stat: bool,
        /// Only these files and folders, relative to the workspace
        #[arg(value_name = "PATH")]
        paths: Vec<PathBuf>,
    },
    /// Make a folder of the host match the workspace, and bring its commits
    Apply {
        #[command(flatten)]
        diff: DiffArgs,
        /// The folder [default: the repo that the sandbox was created on]
        #[arg(value_hint = ValueHint::DirPath)]
        dir: Option<PathBuf>,
        /// Only check, and say what would be done
        #[arg(long)]
        dry_run: bool,
        /// Merge the files that both sides have changed; only overlapping lines are a conflict
        #[arg(long)]
        merge: bool,
        /// Only this file or folder of the workspace, and no commits; can be repeated
        #[arg(long = "path", value_name = "PATH")]
        paths: Vec<PathBuf>,
    },
    /// Bring a sandbox's commits to refs/remotes/sandboxer/NAME/, and no file
    Fetch {
        #[command(flatten)]
        target: Target,
        /// The clone to bring them to [default: the repo that the sandbox was created on]
        #[arg(value_hint = ValueHint::DirPath)]
        dir: Option<PathBuf>,
    },
    /// Bring the source repo's edits and commits into a sandbox
    Sync {
        #[command(flatten)]
        target: Target,
        /// Merge the files that both sides have changed; only overlapping lines are a conflict
        #[arg(long)]
        merge: bool,
    },
    /// Put back what the last apply or pull in a folder replaced
    Undo {
        /// The folder
        #[arg(value_hint = ValueHint::DirPath)]
        dir: PathBuf,
    },
}

#[derive(Args)]
pub struct DiffArgs {
    #[command(flatten)]
    pub target: Target,
    /// Compare with this snapshot, and not with the workspace as it began
    #[arg(long, value_name = "SNAPSHOT")]
    pub since: Option<String>,
    /// Also take the files that git would ignore
    #[arg(long)]
    pub ignored: bool,
}

impl Verb {
    /// Returns the exit code.
    pub async fn run(self, cx: &Context) -> Result<u8> {
        match self {
            Self::Diff { diff, stat, paths } => {
                show_diff(cx, &compare(cx, diff, paths).await?, stat)?;
                Ok(0)
            }
            Self::Apply { diff, dir, dry_run, merge, paths } => {
                apply(cx, diff, paths, dir, ApplyOptions { dry_run, merge }).await
            }
            Self::Fetch { target, dir } => fetch(cx, &cx.attach(target)?, dir).await,
            Self::Sync { target, merge } => sync(cx, &cx.attach(target)?, merge).await,
            Self::Undo { dir } => undo(cx, &dir).await,
        }
    }
}

async fn compare(cx: &Context, args: DiffArgs, paths: Vec<PathBuf>) -> Result<Diff> {
    let DiffArgs { target, since, ignored } = args;
    cx.attach(target)?.diff().with_options(DiffOptions { since, ignored, paths }).await
}

fn warn_of(omitted: &[PathBuf]) {
    let (commits, files): (Vec<_>, Vec<_>) =
        omitted.iter().partition(|path| path.ends_with(".git"));
    for git_dir in commits {
        output::warn(format_args!(
            "left out the commits in {git_dir:?}: that takes git, and such a repository in the folder; `pull` has them"
        ));
    }
    warn_of_files(&files, "ignored by git (see --ignored), unreadable, or unfit for a patch");
}

fn warn_of_files(files: &[&PathBuf], why: &str) {
    if !files.is_empty() {
        output::warn(format_args!("left out {}: {why}", first_of(files)));
    }
}

fn first_of(files: &[impl std::fmt::Debug]) -> String {
    let named = &files[..files.len().min(NAMED_OMISSIONS)];
    match files.len() - named.len() {
        0 => format!("{named:?}"),
        more => format!("{named:?} and {more} more"),
    }
}

fn show_diff(cx: &Context, diff: &Diff, stat: bool) -> Result<()> {
    warn_of(&diff.omitted);
    if !diff.reverted.is_empty() {
        output::warn(format_args!(
            "`apply` will also take back {}, which an earlier one wrote and the sandbox has since undone",
            first_of(&diff.reverted)
        ));
    }
    for Branch { name, commit, repository, .. } in diff.branches.iter().filter(|_| !cx.output.json)
    {
        let place = if repository == Path::new(".") {
            String::new()
        } else {
            format!(" of {repository:?}")
        };
        output::note(format_args!(
            "the branch {name:?}{place} is now at {commit:.12}; `apply` brings its commits"
        ));
    }
    if cx.output.json {
        return cx.output.show(&diff, String::new);
    } else if stat {
        return output::print(patch::summary(&diff.changes, &diff.line_counts()?));
    }
    let mut stdout = BufWriter::new(io::stdout().lock());
    let written = match io::stdout().is_terminal() {
        true => diff.write_patch(Painter::new(&mut stdout)),
        false => diff.write_patch(&mut stdout),
    };
    match written.map(|()| stdout.flush()) {
        Err(error) if !is_broken_pipe(&error) => Err(error),
        Ok(Err(error)) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

async fn apply(
    cx: &Context,
    args: DiffArgs,
    paths: Vec<PathBuf>,
    folder: Option<PathBuf>,
    options: ApplyOptions,
) -> Result<u8> {
    let heading = if options.dry_run { "WOULD APPLY" } else { "APPLIED" };
    let apply = async {
        let diff = compare(cx, args, paths).await?;
        let apply = folder.map_or_else(|| diff.apply_to_source(), |folder| diff.apply(folder));
        apply.with_options(options).await
    };
    super::long(|_| apply, |report| show(cx, &report, heading)).await
}

async fn fetch(cx: &Context, sandbox: &Sandbox, folder: Option<PathBuf>) -> Result<u8> {
    let mut fetch = sandbox.fetch();
    if let Some(folder) = folder {
        fetch = fetch.to(folder);
    }
    super::long(|_| fetch, |report| show(cx, &report, "FETCHED")).await
}

async fn sync(cx: &Context, sandbox: &Sandbox, merge: bool) -> Result<u8> {
    super::long(|_| sandbox.sync().merge(merge), |report| show_sync(cx, &report)).await
}

fn show_sync(cx: &Context, report: &SyncReport) -> Result<()> {
    let (commits, files): (Vec<_>, Vec<_>) =
        report.omitted.iter().partition(|path| path.ends_with(".git"));
    for git_dir in commits {
        output::warn(format_args!(
            "left out the commits in {git_dir:?}: that takes git on the host and inside, and such a repository inside"
        ));
    }
    warn_of_files(&files, "ignored by git, or unreadable; `push` copies them");
    output::withheld(&report.withheld, "push one by its own name to copy it");
    cx.output.show(report, || {
        let table = tabulate("SYNCED", &report.changes, &report.merged, &report.refs);
        table.unwrap_or("the sandbox has all that the repo has\n".into())
    })
}

async fn undo(cx: &Context, folder: &Path) -> Result<u8> {
    super::long(|_| cx.broker.undo(folder), |report| show(cx, &report, "UNDONE")).await
}

fn show(cx: &Context, report: &ApplyReport, heading: &str) -> Result<()> {
    warn_of(&report.omitted);
    cx.output.show(report, || {
        let table = tabulate(heading, &report.changes, &report.merged, &report.refs);
        let table = table.unwrap_or_else(|| format!("nothing to change in {:?}\n", report.folder));
        let kept =
            report.kept.iter().map(|kept| format!("what it replaced is in {kept:?} for a week\n"));
        table + &String::from_iter(kept)
    })
}

/// A row for each file and each ref that was written. `None` if there was none.
fn tabulate(
    heading: &str,
    changes: &[Change],
    merged: &[PathBuf],
    refs: &[String],
) -> Option<String> {
    let files = changes.iter().map(|change| {
        let what = if merged.contains(&change.path) { "merged" } else { change.kind.as_str() };
        [what.into(), change.path.display().to_string()]
    });
    let refs = refs.iter().map(|name| ["commits".into(), name.clone()]);
    let rows: Vec<_> = files.chain(refs).collect();
    (!rows.is_empty()).then(|| table::rows([heading, "PATH"], rows))
}
