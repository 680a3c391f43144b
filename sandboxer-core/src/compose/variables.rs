//! `${VARIABLES}` in a compose file, and the files that give them values.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::Peekable;
use std::str::Chars;

use serde_json::Value;

use super::mistake;
use crate::{Error, ErrorCode, Result};

const MAX_NESTING: usize = 32;
/// How much all values that are put in may add up to. `A=$A$A`, again and again, would fill the memory.
const MAX_INSERTED: usize = 16 << 20;

pub type Variables = BTreeMap<String, String>;

/// Replaces variables, and remembers those that had no value.
#[derive(Default)]
pub struct Interpolation {
    inserted: usize,
    /// Each was asked for, and has no value.
    pub unset: BTreeSet<String>,
    /// Those of them that have no default either, and so were taken for empty.
    pub emptied: BTreeSet<String>,
}

type Lookup<'a> = &'a dyn Fn(&str) -> Option<&'a String>;

impl Interpolation {
    /// Replaces the variables in each value. Keys stay as they are.
    pub fn apply(&mut self, value: &mut Value, variables: &Variables) -> Result<()> {
        match value {
            Value::String(text) if text.contains('$') => {
                *text = self.expand(text, &|name| variables.get(name))?;
                Ok(())
            }
            Value::Array(items) => items.iter_mut().try_for_each(|it| self.apply(it, variables)),
            Value::Object(fields) => {
                fields.values_mut().try_for_each(|it| self.apply(it, variables))
            }
            _ => Ok(()),
        }
    }

    fn expand(&mut self, text: &str, lookup: Lookup) -> Result<String> {
        self.until_brace(&mut text.chars().peekable(), lookup, 0, true)
    }

    /// Reads to the end, or at a `depth` to the brace that closes it. A default that is not needed is only read over.
    fn until_brace(
        &mut self,
        rest: &mut Peekable<Chars>,
        lookup: Lookup,
        depth: usize,
        is_needed: bool,
    ) -> Result<String> {
        let mut text = String::new();
        let mut open_braces = 0;
        while let Some(c) = rest.next() {
            match c {
                '$' if rest.next_if_eq(&'$').is_none() => {
                    text += &self.variable(rest, lookup, depth, is_needed)?;
                    continue;
                }
                '}' if depth > 0 && open_braces == 0 => return Ok(text),
                '{' => open_braces += 1,
                '}' => open_braces -= 1,
                _ => {}
            }
            text.push(c);
        }
        if depth > 0 { Err(mistake("a `${` is never closed")) } else { Ok(text) }
    }

    /// What follows a `$`.
    fn variable(
        &mut self,
        rest: &mut Peekable<Chars>,
        lookup: Lookup,
        depth: usize,
        is_needed: bool,
    ) -> Result<String> {
        if depth == MAX_NESTING {
            return Err(mistake(format!("variables nest more than {MAX_NESTING} deep")));
        }
        let has_braces = rest.next_if_eq(&'{').is_some();
        if !has_braces && !rest.peek().is_some_and(|c| c.is_ascii_alphabetic() || *c == '_') {
            return Ok("$".into());
        }
        let is_in_name = |c: &char| c.is_ascii_alphanumeric() || *c == '_';
        let name: String = std::iter::from_fn(|| rest.next_if(is_in_name)).collect();
        let value = lookup(&name);
        self.unset.extend((is_needed && value.is_none()).then(|| name.clone()));
        self.inserted += value.map_or(0, String::len);
        if self.inserted > MAX_INSERTED {
            return Err(Error::new(ErrorCode::TooLarge, "its variables expand to more than 16MiB"));
        }
        if !has_braces || !name.is_empty() && rest.next_if_eq(&'}').is_some() {
            self.emptied.extend((is_needed && value.is_none()).then_some(name));
            return Ok(value.cloned().unwrap_or_default());
        }

        let has_colon = rest.next_if_eq(&':').is_some();
        let given = value.filter(|value| !has_colon || !value.is_empty());
        let Some(operator @ ('-' | '+' | '?')) = rest.next().filter(|_| !name.is_empty()) else {
            return Err(mistake(format!("Compose has no such form of ${{{name}}}"))
                .with_hint("write `$$` for a `$` that is meant for a shell"));
        };
        let takes_word = given.is_some() == (operator == '+');
        let word = self.until_brace(rest, lookup, depth + 1, is_needed && takes_word)?;
        match operator {
            '?' if takes_word && is_needed => Err(mistake(format!("{name} is not set: {word}"))
                .with_hint("set it in `.env`, or with `env` (`--env`)")),
            _ if takes_word => Ok(word),
            _ => Ok(given.cloned().unwrap_or_default()),
        }
    }

    /// Reads a `.env` or an `env_file`. Its values may name those in `outer`, and its own earlier ones.
    pub fn read_file(&mut self, text: &str, outer: &Variables) -> Result<Variables> {
        let mut found = Variables::new();
        let mut rest = text;
        while let Some(line) = rest.split_inclusive('\n').next() {
            let start = rest;
            rest = &rest[line.len()..];
            let (name, value) = line.split_once(['=', ':']).unwrap_or((line, ""));
            let has_value = name.len() < line.len();
            let after_name = start[line.len() - value.len()..].trim_start_matches([' ', '\t']);
            let name = name.trim().trim_start_matches("export ").trim_start();
            if name.starts_with('#') || name.is_empty() && !has_value {
                continue;
            }
            // The line is not quoted, since it may hold a secret.
            let wrong = |cause: &str| {
                let number = 1 + text[..text.len() - start.len()].matches('\n').count();
                mistake(format!("line {number}: {cause}"))
            };
            if name.is_empty() || name.contains(char::is_whitespace) {
                return Err(wrong("it is not of the form NAME=VALUE"));
            }
            if !has_value {
                found.extend(outer.get(name).map(|value| (name.into(), value.clone())));
                continue;
            }
            let template = match after_name.chars().next() {
                Some(quote @ ('"' | '\'')) => {
                    let (template, after) = quoted(&after_name[1..], quote)
                        .ok_or_else(|| wrong("a quote is never closed"))?;
                    rest = after.split_once('\n').map_or("", |(_, next)| next);
                    template
                }
                _ => value.split(" #").next().unwrap_or_default().trim().into(),
            };
            let value = self.expand(&template, &|name| outer.get(name).or(found.get(name)))?;
            found.insert(name.into(), value);
        }
        Ok(found)
    }
}

/// What stands before the closing quote, with each `$` doubled that is text; and what follows that quote.
fn quoted(text: &str, quote: char) -> Option<(String, &str)> {
    let mut template = String::new();
    let mut rest = text.chars();
    loop {
        match (rest.next()?, quote) {
            (c, _) if c == quote => return Some((template, rest.as_str())),
            ('\\', _) if rest.as_str().starts_with(quote) => template.extend(rest.next()),
            ('\\', '"') => match rest.next()? {
                'n' => template.push('\n'),
                'r' => template.push('\r'),
                't' => template.push('\t'),
                '\\' => template.push('\\'),
                '$' => template.push_str("$$"),
                other => template.extend(['\\', other]),
            },
            ('$', '\'') => template.push_str("$$"),
            (c, _) => template.push(c),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn variables(pairs: &[(&str, &str)]) -> Variables {
        pairs.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect()
    }

    #[test]
    fn variables_expand_as_in_compose() {
        let known = variables(&[("A", "a"), ("EMPTY", "")]);
        let mut interpolation = Interpolation::default();
        let mut expand = |text: &str| interpolation.expand(text, &|name| known.get(name));
        assert_eq!(expand("$A ${A}x $$A $1 $(b) $MISSING.").unwrap(), "a ax $A $1 $(b) .");
        let forms =
            "${EMPTY:-1}${EMPTY-2}${NONE-${A}}${A:+3}${EMPTY:+4}${EMPTY+5}${A:-${B:?x}}${NONE:-{}}";
        assert_eq!(expand(forms).unwrap(), "1a35a{}");
        for text in ["${A", "${}", "${EMPTY:?why}", "${A%b}", &"${A:-".repeat(99)] {
            assert!(expand(text).is_err(), "{text}");
        }
        assert_eq!(Vec::from_iter(interpolation.emptied), ["MISSING"]);
    }

    #[test]
    fn a_file_of_variables_reads_as_in_compose() {
        let text = "# a: b\nexport A = 1 # one\nB='$A\\n' # b\nC=\"$A\\n\n\\$\\\"\"\nD: x#y\nOUTER=2\nE=$OUTER\nF=\nGIVEN\nNONE";
        let outer = variables(&[("OUTER", "3"), ("GIVEN", "4")]);
        let expected =
            [("A", "1"), ("B", "$A\\n"), ("C", "1\n\n$\""), ("D", "x#y"), ("OUTER", "2")];
        let expected =
            variables(&[&expected[..], &[("E", "3"), ("F", ""), ("GIVEN", "4")]].concat());
        let read = |text: &str| Interpolation::default().read_file(text, &outer);
        assert_eq!(read(text).unwrap(), expected);
        assert!(read("A=1\nB='secret").unwrap_err().message().starts_with("line 2"));
        let bomb = format!("A=a\n{}", "A=$A$A\n".repeat(99));
        assert_eq!(read(&bomb).unwrap_err().code(), ErrorCode::TooLarge);
    }
}
