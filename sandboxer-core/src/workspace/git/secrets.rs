//! Taking the secrets out of the files in which git keeps them.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use sandboxer_guest::error::{Context, Fault, FaultKind};

use super::config::{self, Item};
use crate::model::format_size;

/// A file is searched in memory.
const MAX_BYTES: u64 = 256 << 20;

/// How the names of variables, and of a URL's parameters, end if their values are secret.
const SECRET_ENDINGS: [&str; 9] = [
    "extraheader",
    "token",
    "secret",
    "password",
    "passwd",
    "pass",
    "apikey",
    "api-key",
    "api_key",
];

/// A kind of file in a git directory that can hold a secret.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum GitFile {
    Config,
    /// A file that git adds URLs to as it works: a reflog, or `FETCH_HEAD`.
    Log,
    /// Any other file that may name a remote, such as a hook.
    Text,
}

impl GitFile {
    /// What the file at `path` is, if it is one of git's.
    pub fn of(path: &Path, is_git_dir: impl Fn(&Path) -> bool) -> Option<Self> {
        let name = path.file_name()?.as_encoded_bytes();
        match Self::by_name(path) {
            Some((kind, folder)) if folder.ends_with(".git") || is_git_dir(folder) => Some(kind),
            _ => {
                let is_users =
                    name.starts_with(b".gitconfig") || path.ends_with(".config/git/config");
                (is_users || name == b".lfsconfig").then_some(Self::Config)
            }
        }
    }

    /// What the file at `path` would be if it were in a git directory, and which directory that is.
    pub fn by_name(path: &Path) -> Option<(Self, &Path)> {
        let name = path.file_name()?.as_encoded_bytes();
        let folder = path.parent()?;
        // A branch may be named `config` too.
        if let Some(logs) =
            folder.ancestors().find(|it| it.file_name().is_some_and(|it| it == "logs"))
            && (name == b"HEAD"
                || folder.starts_with(logs.join("refs"))
                || logs.ends_with("lfs/logs"))
        {
            let above = logs.parent()?;
            return Some((Self::Log, if above.ends_with("lfs") { above.parent()? } else { above }));
        }
        match (folder.file_name().unwrap_or_default().as_encoded_bytes(), name) {
            (_, b"FETCH_HEAD") => Some((Self::Log, folder)),
            _ if name == b"config" || name.starts_with(b"config.") || name == b"config~" => {
                Some((Self::Config, folder))
            }
            (b"hooks", _) if name.ends_with(b".sample") => None,
            (b"hooks" | b"remotes" | b"branches", _) => Some((Self::Text, folder.parent()?)),
            (b"info", b"http-alternates") => Some((Self::Text, folder.parent()?.parent()?)),
            _ => None,
        }
    }

    /// The contents of `file` without its secrets, if it has any. Its position does not move.
    pub fn scrub(self, file: &File, path: &Path) -> Result<Option<Vec<u8>>, Fault> {
        Ok(self.scrub_text(&read(file, path)?))
    }

    /// `text` without its secrets, if it has any.
    pub fn scrub_text(self, text: &[u8]) -> Option<Vec<u8>> {
        let scrubbed = match self {
            Self::Config => scrub_config(text),
            // A hook can be a compiled program.
            Self::Text if text.contains(&0) => return None,
            Self::Log | Self::Text => scrub_urls(text),
        };
        (scrubbed != text).then_some(scrubbed)
    }
}

/// Reads one of git's files whole, without moving its position.
pub fn read(file: &File, path: &Path) -> Result<Vec<u8>, Fault> {
    let action = || format!("cannot search {path:?} for credentials");
    let length = file.metadata().context(action)?.len();
    if length > MAX_BYTES {
        let message = format!("{}: it is larger than {}", action(), format_size(MAX_BYTES));
        return Err(Fault::new(FaultKind::TooLarge, message));
    }
    let mut text = vec![0; length as usize];
    let mut filled = 0;
    while filled < text.len() {
        match file.read_at(&mut text[filled..], filled as u64).context(action)? {
            0 => text.truncate(filled),
            count => filled += count,
        }
    }
    Ok(text)
}

fn scrub_config(config: &[u8]) -> Vec<u8> {
    let mut scrubbed = Vec::with_capacity(config.len());
    for item in config::items(config) {
        if is_secret(&item) {
            // It may have shared a line with its section's header.
            scrubbed.extend(scrubbed.ends_with(b"]").then_some(b'\n'));
        } else {
            scrubbed.extend(scrub_urls(item.text));
        }
    }
    scrubbed
}

fn is_secret(item: &Item) -> bool {
    let has = |part: &[u8]| find(item.text, part).is_some();
    match (item.section.as_str(), item.key.as_str()) {
        _ if !has(b"=") => false,
        // A helper can be a script that prints the password, and a user name can be a token.
        ("credential", "helper" | "username") => true,
        // A proxy may be given as `user:password@host`, with no scheme.
        (_, "proxy") => has(b"@") && !has(b"://"),
        (_, "sshcommand") => has(b"sshpass"),
        ("alias", _) => false,
        (_, key) => names_a_secret(key.as_bytes()),
    }
}

fn names_a_secret(name: &[u8]) -> bool {
    let name = name.to_ascii_lowercase();
    SECRET_ENDINGS.iter().any(|ending| name.ends_with(ending.as_bytes()))
}

/// `text`, with no login and no secret parameter in any URL.
fn scrub_urls(mut text: &[u8]) -> Vec<u8> {
    let mut scrubbed = Vec::with_capacity(text.len());
    while let Some(colon) = find(text, b"://") {
        let (before, after) = text.split_at(colon + 3);
        let end = after.iter().position(|byte| byte.is_ascii_whitespace() || *byte == b'"');
        let word = &after[..end.unwrap_or(after.len())];
        // Another URL may follow with no space between.
        let url = &word[..find(word, b"://").unwrap_or(word.len())];
        let (login, place) = url.split_at(login_length(url));
        scrubbed.extend(before);
        // For SSH the user is an account's name. Elsewhere it is often the token itself.
        if before.ends_with(b"ssh://") && !login.is_empty() {
            let user = login[..login.len() - 1].iter().take_while(|byte| **byte != b':');
            scrubbed.extend(user.chain(b"@"));
        }
        for part in place.split_inclusive(|byte| matches!(byte, b'?' | b'&')) {
            match find(part, b"=").filter(|equals| names_a_secret(&part[..*equals])) {
                Some(equals) => {
                    scrubbed.extend(&part[..=equals]);
                    scrubbed.extend(part.last().filter(|last| **last == b'&'));
                }
                None => scrubbed.extend(part),
            }
        }
        text = &after[url.len()..];
    }
    scrubbed.extend(text);
    scrubbed
}

/// The length of the `user:password@` at the start of what follows a URL's scheme.
fn login_length(url: &[u8]) -> usize {
    let authority = &url[..find(url, b"/").unwrap_or(url.len())];
    // What follows a colon and is no port is a password, in which a slash was left unescaped.
    let has_no_port = |colon: usize| !authority[colon + 1..].iter().all(u8::is_ascii_digit);
    let is_cut = !authority.contains(&b'@')
        && !authority.starts_with(b"[")
        && find(authority, b":").is_some_and(has_no_port);
    let searched = if is_cut { url } else { authority };
    searched.iter().rposition(|byte| *byte == b'@').map_or(0, |at| at + 1)
}

fn find(text: &[u8], part: &[u8]) -> Option<usize> {
    memchr::memmem::find(text, part)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_loses_its_login_and_nothing_else() {
        for (url, expected) in [
            ("https://me:p@ss@host/a@b.git x@y", "https://host/a@b.git x@y"),
            ("pull https://TOKEN@host: Fast-forward", "pull https://host: Fast-forward"),
            ("https://me:p/w@host/a", "https://host/a"),
            ("ssh://git:pw@host:22/a ssh://git@host/b", "ssh://git@host:22/a ssh://git@host/b"),
            ("https://host/a?private_token=T&b=c", "https://host/a?private_token=&b=c"),
            ("http://a/,http://me:pw@b/", "http://a/,http://b/"),
            ("https://host:8443/@scope git@host:a", "https://host:8443/@scope git@host:a"),
            ("file:///a@b http://[::1]/a@b", "file:///a@b http://[::1]/a@b"),
        ] {
            assert_eq!(String::from_utf8(scrub_urls(url.as_bytes())).unwrap(), expected);
        }
    }

    #[test]
    fn a_config_loses_its_secrets_and_nothing_else() {
        let config = "[http] extraHeader = a \\\n b\n\tproxy = me:pw@proxy:1\n# extraheader = old\n\
            [url \"https://T@host/\"]\n\tinsteadOf = gh:\n[credential]\n\thelper = \"!echo T\"\n\
            [user]\n\temail = me@host\n[sendemail]\n\tsmtpPass = T";
        let expected = "[http]\n[url \"https://host/\"]\n\tinsteadOf = gh:\n[credential]\n\
            [user]\n\temail = me@host\n[sendemail]\n";
        assert_eq!(String::from_utf8(scrub_config(config.as_bytes())).unwrap(), expected);
    }
}
