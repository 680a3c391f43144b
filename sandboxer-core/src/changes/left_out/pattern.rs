//! Git's patterns (`wildmatch`), in the syntax that the `ignore` crate reads, and from another folder.

use std::collections::BTreeSet;

use ignore::gitignore::{Gitignore, GitignoreBuilder};

/// A pattern with more parts is not followed into a subfolder: each `**` doubles the work.
const MAX_PARTS: usize = 16;

/// The same pattern for the `ignore` crate. `None` for one that matches nothing in git.
pub fn translate(pattern: &str) -> Option<String> {
    let mut translated = String::new();
    let mut rest = pattern;
    while let Some(next) = take(&mut rest) {
        match next {
            '\\' => translated.extend(['\\', take(&mut rest)?]),
            // To git, braces are plain characters.
            '{' | '}' => translated.extend(['\\', next]),
            '*' if rest.starts_with('*') => {
                rest = rest.trim_start_matches('*');
                translated += "**";
            }
            '[' => translated += &class(&mut rest)?,
            _ => translated.push(next),
        }
    }
    Some(translated)
}

fn take(rest: &mut &str) -> Option<char> {
    let mut chars = rest.chars();
    let next = chars.next()?;
    *rest = chars.as_str();
    Some(next)
}

/// Reads a class from after its `[`. The crate knows neither escapes nor named classes in one, so its
/// members are spelt out.
fn class(rest: &mut &str) -> Option<String> {
    let is_negated = rest.starts_with(['!', '^']);
    *rest = &rest[usize::from(is_negated)..];
    let mut members = BTreeSet::new();
    let mut range_start = None;
    let mut is_first = true;
    loop {
        let next = take(rest)?;
        let named = rest.strip_prefix(':').and_then(|it| it.split_once(']'));
        let named = named.and_then(|(name, after)| Some((name.strip_suffix(':')?, after)));
        match (next, range_start.take(), named) {
            (']', ..) if !is_first => break,
            ('-', Some(start), _) if !rest.starts_with(']') => {
                let end =
                    take(rest).and_then(|it| if it == '\\' { take(rest) } else { Some(it) })?;
                // Git compares bytes, so a range says nothing useful beyond ASCII.
                members.extend((start..=end.min('\x7f')).chain((start <= end).then_some(end)));
            }
            ('[', _, Some((name, after))) => {
                let is_member = named_class(name)?;
                members.extend(('\x01'..='\x7f').filter(is_member));
                *rest = after;
            }
            _ => {
                let member = if next == '\\' { take(rest)? } else { next };
                members.insert(member);
                range_start = Some(member);
            }
        }
        is_first = false;
    }
    // A slash would tie the pattern to its folder, and no class of git's matches one.
    members.remove(&'/');
    // `]` counts only first, and `-` only last. A NUL, which no name has, keeps `!` and `^` from the front.
    let first = if members.remove(&']') { ']' } else { '\0' };
    let last = if members.remove(&'-') { "-" } else { "" };
    let negation = if is_negated { "!" } else { "" };
    Some(format!("[{negation}{first}{}{last}]", String::from_iter(members)))
}

fn named_class(name: &str) -> Option<fn(&char) -> bool> {
    Some(match name {
        "alnum" => char::is_ascii_alphanumeric,
        "alpha" => char::is_ascii_alphabetic,
        "blank" => |it| matches!(it, ' ' | '\t'),
        "cntrl" => char::is_ascii_control,
        "digit" => char::is_ascii_digit,
        "graph" => char::is_ascii_graphic,
        "lower" => char::is_ascii_lowercase,
        "print" => |it| it.is_ascii_graphic() || *it == ' ',
        "punct" => char::is_ascii_punctuation,
        "space" => char::is_ascii_whitespace,
        "upper" => char::is_ascii_uppercase,
        "xdigit" => char::is_ascii_hexdigit,
        _ => return None,
    })
}

/// A matcher for these patterns. One that makes no sense is skipped, as git skips it.
pub fn compile<'a>(patterns: impl IntoIterator<Item = &'a str>) -> Gitignore {
    let mut builder = GitignoreBuilder::new(".");
    for pattern in patterns.into_iter().filter_map(translate) {
        let _ = builder.add_line(None, &pattern);
    }
    builder.build().unwrap_or_else(|_| Gitignore::empty())
}

/// The patterns that match, from the subfolder `prefix`, what `pattern` matches in it from above.
pub fn from_subfolder(pattern: &str, prefix: &str) -> BTreeSet<String> {
    let (negation, body) = pattern.strip_prefix('!').map_or(("", pattern), |body| ("!", body));
    let (body, slash) = body.strip_suffix('/').map_or((body, ""), |body| (body, "/"));
    if !body.contains('/') {
        return [pattern.into()].into();
    }
    let parts: Vec<_> = body.trim_start_matches('/').split('/').collect();
    let names: Vec<_> = prefix.split('/').collect();
    let rests = if parts.len() > MAX_PARTS { Vec::new() } else { remainders(&parts, &names) };
    rests.iter().map(|rest| format!("{negation}/{rest}{slash}")).collect()
}

/// What is left of a pattern's `parts`, for each way in which they can match the folders `names`.
fn remainders(parts: &[&str], names: &[&str]) -> Vec<String> {
    let matches = |part, name| compile([&*format!("/{part}")]).matched(name, true).is_ignore();
    match (parts, names) {
        ([], _) => Vec::new(),
        (_, []) => vec![parts.join("/")],
        (["**", after @ ..], [_, below @ ..]) => {
            [remainders(after, names), remainders(parts, below)].concat()
        }
        ([part, after @ ..], [name, below @ ..]) if matches(part, name) => remainders(after, below),
        _ => Vec::new(),
    }
}
