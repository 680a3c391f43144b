//! A Dockerfile's stages and steps, with no variable replaced yet.

use parse_dockerfile::{
    self as parser, Flag, HealthcheckArguments, JsonOrStringArray, UnescapedString,
};

use super::lines::{self, Heredoc, Line};
use super::{Mistake, words};

pub const MAX_BYTES: u64 = 1 << 20;
const MAX_STEPS: usize = 1000;
/// Stands for `<<` on the way through the parser, which would look for the heredoc's lines.
const NO_HEREDOC: &str = "\u{1}";

pub struct Dockerfile {
    pub escape: char,
    /// The `ARG`s before the first `FROM`.
    pub globals: Vec<Step>,
    pub stages: Vec<Stage>,
    pub steps: usize,
}

pub struct Stage {
    pub from: Step,
    /// In lower case.
    pub name: Option<String>,
    pub steps: Vec<Step>,
}

#[derive(Clone)]
pub struct Step {
    pub number: usize,
    pub line: Line,
    /// Each as its name and its value, which may be empty.
    pub flags: Vec<(String, String)>,
    pub instruction: Instruction,
}

/// A name, and its value if it is given one.
pub type Pair = (String, Option<String>);

#[derive(Clone)]
pub enum Instruction {
    From { image: String, name: Option<String> },
    Run(Command),
    Copy { sources: Vec<Source>, to: String, unpacks: bool },
    Workdir(String),
    Arg(Vec<Pair>),
    Setting(Setting),
}

/// An instruction that changes no file.
#[derive(Clone)]
pub enum Setting {
    Cmd(Command),
    Entrypoint(Command),
    Env(Vec<Pair>),
    Expose(Vec<String>),
    Healthcheck(Option<Command>),
    Label(Vec<Pair>),
    Maintainer(String),
    Onbuild(String),
    Shell(Vec<String>),
    Stopsignal(String),
    User(String),
    Volume(Vec<String>),
}

#[derive(Clone)]
pub enum Command {
    Exec(Vec<String>),
    Shell(String),
}

#[derive(Clone)]
pub enum Source {
    Pattern(String),
    Heredoc(Heredoc),
}

impl Dockerfile {
    pub fn parse(text: &str) -> Result<Self, Mistake> {
        let escape = lines::escape_of(text)?;
        let lines = lines::split(text, escape)?;
        if let Some(line) = lines.get(MAX_STEPS) {
            return Err(Mistake::new(
                line.number,
                format!("a Dockerfile may have {MAX_STEPS} steps"),
            ));
        }
        let mut file = Self { escape, globals: Vec::new(), stages: Vec::new(), steps: lines.len() };
        for (line, number) in lines.into_iter().zip(1..) {
            let step = Step::parse(line, number, escape)?;
            let mistake = |cause| Err(Mistake::new(step.line.number, cause));
            match (&step.instruction, file.stages.last_mut()) {
                (Instruction::From { name, .. }, _) => {
                    let name = name.as_deref().map(str::to_ascii_lowercase);
                    if name.is_some() && file.stages.iter().any(|stage| stage.name == name) {
                        return mistake("an earlier stage has this name");
                    }
                    file.stages.push(Stage { from: step, name, steps: Vec::new() });
                }
                (_, Some(stage)) => stage.steps.push(step),
                (Instruction::Arg(_), None) => file.globals.push(step),
                (_, None) => return mistake("only ARG may come before the first FROM"),
            }
        }
        if file.stages.is_empty() { Err(Mistake::new(1, "there is no FROM")) } else { Ok(file) }
    }
    pub fn stage_named(&self, name: &str) -> Option<usize> {
        self.stages.iter().position(|stage| stage.name == Some(name.to_ascii_lowercase()))
    }
}

impl Step {
    /// The steps in the text of `ONBUILD`s. They stand where `place` does.
    pub fn parse_triggers(text: &str, place: &Step, escape: char) -> Result<Vec<Self>, Mistake> {
        let lines = super::lines::split(text, escape)?.into_iter();
        let lines = lines.map(|line| Line { number: place.line.number, ..line });
        lines.map(|line| Self::parse(line, place.number, escape)).collect()
    }

    pub fn parse(line: Line, number: usize, escape: char) -> Result<Self, Mistake> {
        let (flags, instruction) =
            read(&line, escape).map_err(|cause| Mistake::new(line.number, cause))?;
        Ok(Self { number, line, flags, instruction })
    }

    pub fn flag(&self, name: &str) -> Option<&str> {
        self.flags.iter().rfind(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }
}

type Flags = Vec<(String, String)>;

fn read(line: &Line, escape: char) -> Result<(Flags, Instruction), String> {
    use {Instruction as Own, parser::Instruction as Parsed};
    if line.text.contains(['\0', '\u{1}']) {
        return Err("it holds a control character".into());
    }
    let text = format!("# escape={escape}\nFROM a\n{}", line.text.replace("<<", NO_HEREDOC));
    let parsed = parser::parse(&text).map_err(|error| {
        let cause = error.to_string();
        cause.rsplit_once(" at line ").map_or(&*cause, |(cause, _)| cause).to_owned()
    })?;
    let setting = |setting| (&[][..], "", Own::Setting(setting));
    let (flags, known, instruction) = match parsed.instructions.get(1).ok_or("it is empty")? {
        Parsed::From(it) => {
            let name = it.as_.as_ref().map(|(_, name)| text_of(name));
            (&it.options[..], "platform", Own::From { image: text_of(&it.image), name })
        }
        Parsed::Run(it) => (&it.options[..], "mount network", Own::Run(command(&it.arguments))),
        Parsed::Copy(it) => {
            (&it.options[..], "from chown chmod link", copy(line, &it.src, &it.dest, false))
        }
        Parsed::Add(it) => {
            (&it.options[..], "chown chmod link", copy(line, &it.src, &it.dest, true))
        }
        Parsed::Workdir(it) => (&[][..], "", Own::Workdir(text_of(&it.arguments))),
        Parsed::Arg(it) => (&[][..], "", Own::Arg(pairs(&text_of(&it.arguments), escape))),
        Parsed::Healthcheck(it) => {
            let test = match &it.arguments {
                HealthcheckArguments::Cmd { arguments, .. } => Some(command(arguments)),
                _ => None,
            };
            let known = "interval timeout start-period start-interval retries";
            (&it.options[..], known, Own::Setting(Setting::Healthcheck(test)))
        }
        Parsed::Cmd(it) => setting(Setting::Cmd(command(&it.arguments))),
        Parsed::Entrypoint(it) => setting(Setting::Entrypoint(command(&it.arguments))),
        Parsed::Env(it) => setting(Setting::Env(assignments(&text_of(&it.arguments), escape)?)),
        Parsed::Label(it) => setting(Setting::Label(assignments(&text_of(&it.arguments), escape)?)),
        Parsed::Expose(it) => setting(Setting::Expose(texts(&it.arguments))),
        Parsed::Maintainer(it) => setting(Setting::Maintainer(text_of(&it.name))),
        Parsed::Shell(it) => setting(Setting::Shell(texts(&it.arguments))),
        Parsed::Stopsignal(it) => setting(Setting::Stopsignal(text_of(&it.arguments))),
        Parsed::User(it) => setting(Setting::User(text_of(&it.arguments))),
        Parsed::Volume(it) => setting(Setting::Volume(match &it.arguments {
            JsonOrStringArray::Json(paths) => texts(&paths.value),
            JsonOrStringArray::String(paths) => texts(paths),
        })),
        Parsed::Onbuild(_) => {
            let text = with_heredocs(line.text["ONBUILD".len()..].trim_start(), &line.heredocs);
            setting(Setting::Onbuild(text))
        }
        _ => return Err("this instruction is not supported".into()),
    };
    let flag = |flag: &Flag| match text_of(&flag.name) {
        name if known.split(' ').any(|known| known == name) => {
            Ok((name, flag.value.as_ref().map(text_of).unwrap_or_default()))
        }
        name => Err(format!("--{name} is not supported")),
    };
    Ok((flags.iter().map(flag).collect::<Result<_, _>>()?, instruction))
}

/// `text`, and after it the lines of its heredocs, as a shell reads them.
pub fn with_heredocs(text: &str, heredocs: &[Heredoc]) -> String {
    let bodies = heredocs.iter().map(|heredoc| format!("\n{}{}", heredoc.raw, heredoc.name));
    [text.into()].into_iter().chain(bodies).collect()
}

fn text_of(parsed: &UnescapedString) -> String {
    parsed.value.replace(NO_HEREDOC, "<<")
}

fn texts(parsed: &[UnescapedString]) -> Vec<String> {
    parsed.iter().map(text_of).collect()
}

fn command(parsed: &parser::Command) -> Command {
    match parsed {
        parser::Command::Exec(argv) => Command::Exec(texts(&argv.value)),
        parser::Command::Shell(script) => Command::Shell(script.value.replace(NO_HEREDOC, "<<")),
        _ => Command::Exec(Vec::new()),
    }
}

fn copy(
    line: &Line,
    sources: &[parser::Source],
    to: &UnescapedString,
    unpacks: bool,
) -> Instruction {
    let mut heredocs = line.heredocs.iter().peekable();
    let paths = sources.iter().filter_map(|source| match source {
        parser::Source::Path(path) => Some(text_of(path)),
        _ => None,
    });
    let sources = paths.map(|path| match heredocs.next_if(|heredoc| heredoc.word == path) {
        Some(heredoc) => Source::Heredoc(heredoc.clone()),
        None => Source::Pattern(path),
    });
    Instruction::Copy { sources: sources.collect(), to: text_of(to), unpacks }
}

fn pairs(text: &str, escape: char) -> Vec<Pair> {
    let pair = |word: &str| match word.split_once('=') {
        Some((name, value)) => (name.into(), Some(value.into())),
        None => (word.into(), None),
    };
    words::split(text, escape).into_iter().map(pair).collect()
}

/// `NAME=VALUE...`, or the older `NAME VALUE`, in which the value is the rest of the line.
fn assignments(text: &str, escape: char) -> Result<Vec<Pair>, String> {
    let pairs = pairs(text, escape);
    match (&pairs[..], text.split_once(char::is_whitespace)) {
        ([(name, None), _, ..], Some((_, value))) => {
            Ok(vec![(name.clone(), Some(value.trim_start().into()))])
        }
        _ => match pairs.iter().find(|(name, value)| name.is_empty() || value.is_none()) {
            Some((name, _)) => Err(format!("{name:?} is not of the form NAME=VALUE")),
            None => Ok(pairs),
        },
    }
}

#[test]
fn what_cannot_be_followed_is_a_mistake_on_its_line() {
    for (text, line, cause) in [
        ("RUN a", 1, "only ARG may come"),
        ("FROM a\n\nCOPY --parents a b", 3, "--parents is not supported"),
        ("FROM a\nRUN \\\n a\nFETCH a", 4, "unknown instruction"),
        ("FROM a AS b\nFROM a as B", 2, "an earlier stage"),
        ("FROM a\nENV A=1 B", 2, "NAME=VALUE"),
        ("# syntax=example.com/other\nFROM a", 1, "only Docker's own"),
        ("", 1, "no FROM"),
    ] {
        let mistake = Dockerfile::parse(text).err().unwrap();
        assert!(mistake.line == line && mistake.cause.contains(cause), "{text:?}: {mistake:?}");
    }
}
