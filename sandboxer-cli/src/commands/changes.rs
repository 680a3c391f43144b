//! `diff`, `apply` and `undo`.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};

use clap::{Args, Subcommand, ValueHint};
use sandboxer_core::embed::WithOptions;
use sandboxer_core::options::DiffOptions;
use sandboxer_core::{ApplyReport, Branch, Change, Diff, Result};

use super::Context;
use super::target::Target;
use crate::terminal::output::{self, is_broken_pipe};
use crate::terminal::patch::{self, Painter};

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
            Self::Diff { diff: args, stat } => {
                diff(cx, args, stat).await?;
                Ok(0)
            }
            Self::Apply { diff, dir, dry_run } => apply(cx, diff, dir, dry_run).await,
            Self::Undo { dir } => undo(cx, &dir).await,
        }
    }
}

async fn compare(cx: &Context, DiffArgs { target, since, ignored }: DiffArgs) -> Result<Diff> {
    cx.attach(target)?.diff().with_options(DiffOptions { since, ignored, paths: Vec::new() }).await
}

fn warn_of(omitted: &[PathBuf]) {
    let (commits, files): (Vec<_>, Vec<_>) =
        omitted.iter().partition(|path| path.ends_with(".git"));
    for git_dir in commits {
        output::warn(format_args!(
            "left out the commits in {git_dir:?}: that takes git, and such a repository in the folder; `pull` has them"
        ));
    }
    let named = &files[..files.len().min(NAMED_OMISSIONS)];
    let more = match files.len() - named.len() {
        0 => String::new(),
        more => format!(" and {more} more"),
    };
    if !named.is_empty() {
        output::warn(format_args!(
            "left out {named:?}{more}: ignored by git (see --ignored), unreadable, or unfit for a patch"
        ));
    }
}

async fn diff(cx: &Context, args: DiffArgs, stat: bool) -> Result<()> {
    let diff = compare(cx, args).await?;
    warn_of(&diff.omitted);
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

async fn apply(cx: &Context, args: DiffArgs, folder: Option<PathBuf>, dry_run: bool) -> Result<u8> {
    let apply = async {
        let diff = compare(cx, args).await?;
        let apply = folder.map_or_else(|| diff.apply_to_source(), |folder| diff.apply(folder));
        apply.dry_run(dry_run).await
    };
    let heading = if dry_run { "WOULD APPLY" } else { "APPLIED" };
    super::long(|_| apply, |report| show(cx, &report, heading)).await
}

async fn undo(cx: &Context, folder: &Path) -> Result<u8> {
    super::long(|_| cx.broker.undo(folder), |report| show(cx, &report, "UNDONE")).await
}

fn show(cx: &Context, report: &ApplyReport, heading: &str) -> Result<()> {
    warn_of(&report.omitted);
    cx.output.show(report, || {
        let row = |change: &Change| [change.kind.to_string(), change.path.display().to_string()];
        let refs = report.refs.iter().map(|name| ["commits".into(), name.clone()]);
        let rows: Vec<_> = report.changes.iter().map(row).chain(refs).collect();
        let table = match rows.is_empty() {
            true => format!("nothing to change in {:?}\n", report.folder),
            false => crate::terminal::table::rows([heading, "PATH"], rows),
        };
        let kept =
            report.kept.iter().map(|kept| format!("what it replaced is in {kept:?} for a week\n"));
        table + &String::from_iter(kept)
    })
}
