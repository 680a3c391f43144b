//! Quotes, escapes and variables in the arguments of an instruction.

use std::iter::Peekable;
use std::str::Chars;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use wildcard::Wildcard;

/// `ENV A=$A$A`, again and again, would fill the memory.
const MAX_LENGTH: usize = 1 << 20;
const MAX_REPLACED: usize = 16 << 20;
const MAX_NESTING: usize = 32;
/// Matching a pattern tries each part of the value.
const MAX_MATCHED: usize = 1 << 10;

/// Splits at the spaces outside quotes, and keeps the quotes.
pub fn split(text: &str, escape: char) -> Vec<&str> {
    let (mut quote, mut is_escaped) = (None, false);
    let is_gap = |c: char| {
        match (std::mem::take(&mut is_escaped), quote) {
            (true, _) => {}
            (_, None) if c.is_whitespace() => return true,
            _ if c == escape && quote != Some('\'') => is_escaped = true,
            (_, None) if c == '"' || c == '\'' => quote = Some(c),
            _ if quote == Some(c) => quote = None,
            _ => {}
        }
        false
    };
    text.split(is_gap).filter(|word| !word.is_empty()).collect()
}

/// The variables that an instruction sees. A later one hides an earlier one of its name.
#[derive(Clone)]
pub struct Scope {
    pub escape: char,
    pub variables: Vec<(String, String)>,
    /// The bytes that variables have been replaced with, in the whole build.
    spent: Arc<AtomicUsize>,
}

impl Scope {
    /// The first scope of a build.
    pub fn new(escape: char, variables: Vec<(String, String)>) -> Self {
        Self { escape, variables, spent: Arc::default() }
    }

    /// Another scope of the same build.
    pub fn with(&self, variables: Vec<(String, String)>) -> Self {
        Self { escape: self.escape, variables, spent: self.spent.clone() }
    }

    fn spend(&self, text: String) -> Result<String, String> {
        match self.spent.fetch_add(text.len(), Ordering::Relaxed) + text.len() {
            ..=MAX_REPLACED => Ok(text),
            _ => Err("the variables expand to more than 16MiB in all".into()),
        }
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.variables.iter().rfind(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }

    /// Replaces the variables in `word`, and takes its quotes off.
    pub fn expand(&self, word: &str) -> Result<String, String> {
        Reader { scope: self, rest: word.chars().peekable(), has_quotes: true, depth: 0 }.until(&[])
    }

    /// The same for a heredoc, in which quotes are text.
    pub fn expand_text(&self, text: &str) -> Result<String, String> {
        Reader { scope: self, rest: text.chars().peekable(), has_quotes: false, depth: 0 }
            .until(&[])
    }
}

struct Reader<'a> {
    scope: &'a Scope,
    rest: Peekable<Chars<'a>>,
    has_quotes: bool,
    depth: usize,
}

impl Reader<'_> {
    /// Reads up to one of `ends`, which stays unread.
    fn until(&mut self, ends: &[char]) -> Result<String, String> {
        let mut text = String::new();
        let mut quote = None;
        while let Some(c) = self.rest.next_if(|c| quote.is_some() || !ends.contains(c)) {
            let escape = self.scope.escape;
            match (quote, c) {
                _ if quote == Some(c) => quote = None,
                (Some('\''), _) => text.push(c),
                (None, '"' | '\'') if self.has_quotes => quote = Some(c),
                (_, '$') => text += &self.scope.spend(self.variable()?)?,
                (None, _) if c == escape => text.extend(self.rest.next()),
                (Some(_), _) if c == escape => {
                    text.push(
                        self.rest.next_if(|next| ['"', '$', escape].contains(next)).unwrap_or(c),
                    );
                }
                _ => text.push(c),
            }
            if text.len() > MAX_LENGTH {
                return Err("a value is longer than 1MiB".into());
            }
        }
        quote.map_or(Ok(text), |quote| Err(format!("a {quote} is never closed")))
    }

    /// What follows a `$`.
    fn variable(&mut self) -> Result<String, String> {
        let has_braces = self.rest.next_if_eq(&'{').is_some();
        let is_in_name = |c: &char| c.is_alphanumeric() || *c == '_';
        let name: String = std::iter::from_fn(|| self.rest.next_if(is_in_name)).collect();
        let value = self.scope.get(&name);
        if !has_braces {
            return Ok(if name.is_empty() { "$" } else { value.unwrap_or_default() }.into());
        }
        self.depth += 1;
        if self.depth > MAX_NESTING {
            return Err(format!("variables nest more than {MAX_NESTING} deep"));
        }
        let text = match self.rest.peek() {
            Some('}') if !name.is_empty() => value.unwrap_or_default().into(),
            _ => self.modified(&name, value)?,
        };
        self.depth -= 1;
        self.rest.next_if_eq(&'}').map(|_| text).ok_or_else(|| format!("${{{name} is never closed"))
    }

    fn modified(&mut self, name: &str, value: Option<&str>) -> Result<String, String> {
        let has_colon = self.rest.next_if_eq(&':').is_some();
        let given = value.filter(|value| !has_colon || !value.is_empty());
        let operator = self.rest.next();
        let is_doubled = matches!(operator, Some('#' | '%' | '/'))
            && self.rest.next_if(|next| Some(*next) == operator).is_some();
        let word = self.until(if operator == Some('/') { &['/', '}'] } else { &['}'] })?;
        match operator.filter(|_| !name.is_empty()) {
            Some('-') => Ok(given.map_or(word, Into::into)),
            Some('+') => Ok(given.map(|_| word).unwrap_or_default()),
            Some('?') => given.map(Into::into).ok_or_else(|| format!("{name} is not set: {word}")),
            Some(operator @ ('#' | '%' | '/')) if !has_colon => {
                let replacement = match self.rest.next_if_eq(&'/') {
                    Some(_) => self.until(&['}'])?,
                    None => String::new(),
                };
                edit(value.unwrap_or_default(), operator, is_doubled, &word, &replacement)
            }
            _ => Err(format!("Docker has no such form of ${{{name}}}")),
        }
    }
}

/// `${value#pattern}`, `${value%pattern}` or `${value/pattern/replacement}`.
fn edit(
    value: &str,
    operator: char,
    is_doubled: bool,
    pattern: &str,
    replacement: &str,
) -> Result<String, String> {
    if value.len().max(pattern.len()) > MAX_MATCHED {
        return Err("a pattern and its value may have 1KiB each".into());
    }
    let pattern = Wildcard::new(pattern.as_bytes()).map_err(|error| error.to_string())?;
    let matches = |text: &str| pattern.is_match(text.as_bytes());
    let cuts = || (0..=value.len()).filter(|at| value.is_char_boundary(*at));
    if operator == '#' {
        let mut ends = cuts().filter(|end| matches(&value[..*end]));
        return Ok(
            value[if is_doubled { ends.next_back() } else { ends.next() }.unwrap_or(0)..].into()
        );
    } else if operator == '%' {
        let mut starts = cuts().filter(|start| matches(&value[*start..]));
        let start = if is_doubled { starts.next() } else { starts.next_back() };
        return Ok(value[..start.unwrap_or(value.len())].into());
    }
    let (mut text, mut done) = (String::new(), 0);
    for start in cuts() {
        let is_open = start >= done && (is_doubled || done == 0);
        if let Some(end) =
            cuts().rfind(|end| is_open && *end > start && matches(&value[start..*end]))
        {
            text.extend([&value[done..start], replacement]);
            done = end;
        }
    }
    Ok(text + &value[done..])
}

#[test]
fn words_expand_as_in_docker() {
    let variables = [("A", "foobarbar"), ("EMPTY", "")].map(|(k, v)| (k.into(), v.into())).into();
    let scope = Scope::new('\\', variables);
    for (word, expected) in [
        (r#"$A/${A}x$NONE$"#, "foobarbar/foobarbarx$"),
        (r#"'$A' "$A \$ \n" \$A\ "#, r"$A foobarbar $ \n $A "),
        (
            "${EMPTY:-a}${EMPTY-b}${NONE-c}${A:+d}${EMPTY:+e}${EMPTY+f}${NONE:-${A}}",
            "acdffoobarbar",
        ),
        (
            "${A#f*b} ${A##f*b} ${A%b*} ${A%%b*} ${A/ba/x} ${A//ba/x}",
            "arbar ar foobar foo fooxrbar fooxrxr",
        ),
    ] {
        assert_eq!(scope.expand(word).unwrap(), expected);
    }
    for word in ["'a", "${A", "${}", "${NONE:?why}", "${A:0:2}", &"${A:-".repeat(99)] {
        assert!(scope.expand(word).is_err(), "{word}");
    }
    assert_eq!(scope.expand_text("'$A'").unwrap(), "'foobarbar'");
    assert_eq!(split(r#" a="b c"  d\ e 'f\' g"#, '\\'), [r#"a="b c""#, r"d\ e", r"'f\'", "g"]);
}
