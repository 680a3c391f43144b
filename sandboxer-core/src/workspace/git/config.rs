//! Reading git's configuration files (`git-config`, "Syntax") in a way that keeps their text.

/// A section's header, a variable, or a line with neither.
pub struct Item<'a> {
    /// As it is written, with the lines that continue it.
    pub text: &'a [u8],
    /// In lower case, and without any subsection.
    pub section: String,
    /// In lower case. It is empty if this is no variable.
    pub key: String,
    /// Whether the variable is commented out.
    pub is_comment: bool,
}

/// The items of a file. Their texts add up to all of it.
pub fn items(mut rest: &[u8]) -> Vec<Item<'_>> {
    let mut items = Vec::new();
    let mut section = String::new();
    while !rest.is_empty() {
        let line = &rest[..line_length(rest)];
        let start = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii_start();
        let mut item =
            Item { text: line, section: section.clone(), key: String::new(), is_comment: false };
        if let Some(header) = start.strip_prefix(b"[") {
            section = name_at(header);
            // A variable may follow on the same line.
            item.text = &line[..line.len() - header.len() + header_length(header)];
        } else {
            let marks = start.iter().take_while(|byte| b"#; \t".contains(byte)).count();
            item.is_comment = marks > 0;
            item.key = name_at(&start[marks..]);
        }
        rest = &rest[item.text.len()..];
        items.push(item);
    }
    items
}

/// Each value of `key` in a section whose name starts with `section`.
pub fn values(config: &[u8], section: &str, key: &str) -> Vec<Vec<u8>> {
    let is_it = |item: &&Item| item.section.starts_with(section) && item.key == key;
    items(config).iter().filter(is_it).filter(|item| !item.is_comment).map(Item::value).collect()
}

impl Item<'_> {
    fn value(&self) -> Vec<u8> {
        let mut bytes = self.text.iter().skip_while(|byte| **byte != b'=').skip(1);
        let mut value = Vec::new();
        let mut is_quoted = false;
        while let Some(byte) = bytes.next() {
            match byte {
                b'"' => is_quoted = !is_quoted,
                b'#' | b';' if !is_quoted => break,
                b'\\' => value.extend(bytes.next().filter(|escaped| **escaped != b'\n')),
                _ => value.push(*byte),
            }
        }
        value.trim_ascii().into()
    }
}

fn name_at(text: &[u8]) -> String {
    let name = text.iter().take_while(|byte| byte.is_ascii_alphanumeric() || **byte == b'-');
    name.map(|byte| char::from(byte.to_ascii_lowercase())).collect()
}

/// The length through the first line end that no backslash continues. A comment is never continued.
fn line_length(text: &[u8]) -> usize {
    let mut is_quoted = false;
    let mut in_comment = false;
    let mut index = 0;
    while let Some(byte) = text.get(index) {
        index += 1;
        match byte {
            b'\n' => break,
            _ if in_comment => {}
            b'\\' if text[index..].starts_with(b"\r\n") => index += 2,
            b'\\' => index += 1,
            b'"' => is_quoted = !is_quoted,
            b'#' | b';' => in_comment = !is_quoted,
            _ => {}
        }
    }
    index.min(text.len())
}

/// The length through the `]` that is outside the subsection's quotes.
fn header_length(header: &[u8]) -> usize {
    let mut is_quoted = false;
    let mut bytes = header.iter().enumerate();
    while let Some((index, byte)) = bytes.next() {
        match byte {
            b'\\' => drop(bytes.next()),
            b'"' => is_quoted = !is_quoted,
            b']' if !is_quoted => return index + 1,
            _ => {}
        }
    }
    header.len()
}

#[test]
fn values_are_read_as_git_reads_them() {
    let config = b"[Include] path = one # not\\\n\tPATH = \"t;w\"\\\no\n# path = no\n\
        [includeIf \"gitdir:a]b\"]\npath=three\n[core]\npath=no";
    assert_eq!(values(config, "include", "path"), [&b"one"[..], b"t;wo", b"three"]);
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn the_items_add_up_to_the_file(config in r#"[\[\]"\\#; =a\r\n]{0,40}"#) {
        let texts: Vec<_> = items(config.as_bytes()).iter().map(|item| item.text).collect();
        proptest::prop_assert_eq!(texts.concat(), config.as_bytes());
    }
}
