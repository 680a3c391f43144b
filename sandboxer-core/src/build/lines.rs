//! Dividing a Dockerfile into instructions: comments, continued lines and heredocs.
//!
//! The parser library knows a heredoc only at the start of a `RUN`, and `RUN cat <<EOF >file` is the usual one. So
//! it is given each instruction as one line.

use super::{Mistake, words};

/// An instruction, on one line.
#[derive(Clone, Debug, PartialEq)]
pub struct Line {
    /// Where it starts, from 1.
    pub number: usize,
    pub text: String,
    pub heredocs: Vec<Heredoc>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Heredoc {
    /// As it stands in the instruction, such as `<<-"EOF"`.
    pub word: String,
    pub name: String,
    /// As it is written, with no end line.
    pub raw: String,
}

impl Heredoc {
    fn of(word: &str) -> Option<Self> {
        let rest = word.trim_start_matches(|c: char| c.is_ascii_digit()).strip_prefix("<<")?;
        let rest = rest.strip_prefix('-').unwrap_or(rest);
        let name = rest.replace(['"', '\'', '\\'], "");
        let is_heredoc = !name.is_empty() && !rest.contains('<');
        is_heredoc.then(|| Self { word: word.into(), name, raw: String::new() })
    }

    fn strips_tabs(&self) -> bool {
        self.word.contains("<<-")
    }

    /// Whether its variables are replaced, which they are unless its name is quoted.
    pub fn expands(&self) -> bool {
        !self.word.contains(['"', '\'', '\\'])
    }

    pub fn text(&self) -> String {
        let lines = self.raw.split_inclusive('\n');
        lines
            .map(|line| if self.strips_tabs() { line.trim_start_matches('\t') } else { line })
            .collect()
    }
}

/// The character that the directive `escape` names. Directives come before all else.
pub fn escape_of(text: &str) -> Result<char, Mistake> {
    let mut escape = '\\';
    for (index, line) in text.lines().enumerate() {
        let directive = line.trim().strip_prefix('#').and_then(|rest| rest.split_once('='));
        let Some((name, value)) = directive else { break };
        match (name.trim().to_ascii_lowercase().as_str(), value.trim()) {
            ("escape", "\\") | ("check", _) => {}
            ("escape", "`") => escape = '`',
            ("escape", _) => return Err(Mistake::new(index + 1, "the escape must be \\ or `")),
            ("syntax", image) if image.contains("docker/dockerfile") => {}
            ("syntax", _) => {
                return Err(Mistake::new(index + 1, "only Docker's own syntax is supported"));
            }
            _ => break,
        }
    }
    Ok(escape)
}

pub fn split(text: &str, escape: char) -> Result<Vec<Line>, Mistake> {
    let is_blank = |line: &str| line.trim_start().is_empty() || line.trim_start().starts_with('#');
    let mut physical = text.lines().zip(1..);
    let mut lines = Vec::new();
    while let Some((first, number)) = physical.find(|(line, _)| !is_blank(line)) {
        let mut text = first.trim_start().to_owned();
        while let Some(length) =
            text.trim_end_matches([' ', '\t']).strip_suffix(escape).map(str::len)
        {
            text.truncate(length);
            let Some((next, _)) = physical.find(|(line, _)| !is_blank(line)) else { break };
            text += next;
        }
        text.truncate(text.trim_end().len());

        let mut heredocs = heredocs_of(&text, escape);
        for heredoc in &mut heredocs {
            loop {
                let unended =
                    || Mistake::new(number, format!("no line ends the heredoc {}", heredoc.name));
                let (line, _) = physical.next().ok_or_else(unended)?;
                if heredoc.name
                    == if heredoc.strips_tabs() { line.trim_start_matches('\t') } else { line }
                {
                    break;
                }
                heredoc.raw.extend([line, "\n"]);
            }
        }
        lines.push(Line { number, text, heredocs });
    }
    Ok(lines)
}

fn heredocs_of(text: &str, escape: char) -> Vec<Heredoc> {
    let words = words::split(text, escape);
    let mut keywords = words.iter().map(|word| word.to_ascii_uppercase());
    let keyword = keywords.find(|word| word != "ONBUILD").unwrap_or_default();
    if !matches!(keyword.as_str(), "RUN" | "COPY" | "ADD") {
        return Vec::new();
    }
    // As in a shell, a space may stand before the name.
    let mut joined = Vec::new();
    let mut words = words.into_iter();
    while let Some(word) = words.next() {
        let name = matches!(word, "<<" | "<<-").then(|| words.next()).flatten();
        joined.push(name.map_or(word.into(), |name| format!("{word}{name}")));
    }
    joined.iter().filter_map(|word: &String| Heredoc::of(word)).collect()
}

#[test]
fn lines_are_joined_as_docker_joins_them() {
    let text = "# a\n\n  RUN a \\  \n# b\n\n  b\nrun cat <<A <<- 'B' \"<<C\" <<<D\n# c \\\nA\n\td\n\tB\nUSER e\\";
    let lines = split(text, '\\').unwrap();
    let texts: Vec<_> = lines.iter().map(|line| (line.number, line.text.as_str())).collect();
    assert_eq!(texts, [(3, "RUN a   b"), (7, "run cat <<A <<- 'B' \"<<C\" <<<D"), (12, "USER e")]);
    let heredocs: Vec<_> = lines[1].heredocs.iter().map(|it| (it.text(), it.expands())).collect();
    assert_eq!(heredocs, [("# c \\\n".into(), true), ("d\n".into(), false)]);
    assert_eq!(split("FROM a\nRUN <<A\nb", '\\').unwrap_err().line, 2);
}
