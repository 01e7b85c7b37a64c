//! Runs the git commands that contact the remote. Every user of the machine can read a process's
//! arguments, so the credentials in the URL are passed in git's environment instead.

use std::ffi::OsString;
use std::io::{
    ErrorKind, {self},
};
use std::os::unix::ffi::OsStringExt;
use std::process::Command;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use percent_encoding::percent_decode_str;

use super::repository::Repository;

/// `printf` is built into the shell, so no process gets these values as arguments.
const CREDENTIAL_HELPER: &str = r#"!f() { test "$1" != get || printf 'username=%s\npassword=%s\n' "$SANDGATE_URL_USER" "$SANDGATE_URL_PASSWORD"; }; f"#;

pub struct Transport {
    /// How to call git. If the remote refuses the credentials of one, the next is tried.
    attempts: Vec<Invocation>,
}

#[derive(Clone, Default)]
struct Invocation {
    /// The URL that git gets as an argument.
    url: String,
    config: Vec<(String, OsString)>,
    variables: Vec<(&'static str, OsString)>,
}

/// One timeout that several commands share.
#[derive(Clone, Copy)]
pub struct Deadline {
    start: Instant,
    timeout: Duration,
}

impl Deadline {
    pub fn after(timeout: Duration) -> Self {
        Self { start: Instant::now(), timeout }
    }
}

impl Transport {
    pub fn new(url: &str) -> Result<Self, String> {
        let unchanged = Invocation { url: url.into(), ..Invocation::default() };
        let (scheme, rest) = url.split_once("://").unwrap_or_default();
        let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let (login, host) = authority.rsplit_once('@').unwrap_or(("", authority));
        let attempts = match scheme {
            "http" | "https" => {
                // Such a URL usually has a password with a `/` in it, which git takes for a path.
                if url::Url::parse(url).is_err() && path.contains('@') {
                    return Err("--policy-git is not a valid URL: percent-encode any /, ? or # \
                                in its user name and password"
                        .into());
                }
                http_attempts(scheme, login, host, path)?
            }
            // git never asks a credential helper for an FTP password.
            "ftp" | "ftps" if !login.is_empty() => vec![Invocation::with_hidden_url(url)],
            "ssh" | "git+ssh" | "ssh+git" | "git" if login.contains(':') => {
                return Err(format!(
                    "--policy-git has a password, which git cannot use with {scheme}://: remove it"
                ));
            }
            _ => vec![unchanged],
        };
        Ok(Self { attempts })
    }

    /// Runs `git COMMAND... -- URL REFS...`, and returns its output.
    pub fn run(
        &self,
        repository: &Repository,
        command: &[&str],
        refs: &[&str],
        deadline: Deadline,
    ) -> io::Result<Vec<u8>> {
        let mut result = Err(ErrorKind::InvalidInput.into());
        for attempt in &self.attempts {
            let mut git = repository.git();
            attempt.configure(&mut git);
            // The test for refused credentials below reads git's message in English.
            git.env("LC_ALL", "C").args(command).args(["--", &attempt.url]).args(refs);
            let remaining = deadline.timeout.saturating_sub(deadline.start.elapsed());
            result = repository.execute(&mut git, b"", remaining);
            match &result {
                Err(error) if error.kind() == ErrorKind::TimedOut => {
                    let message = format!("no answer within {:?}", deadline.timeout);
                    return Err(io::Error::new(ErrorKind::TimedOut, message));
                }
                Err(error) if error.to_string().contains("Authentication failed") => {}
                _ => break,
            }
        }
        result
    }
}

fn http_attempts(
    scheme: &str,
    login: &str,
    host: &str,
    path: &str,
) -> Result<Vec<Invocation>, String> {
    // git matches its settings only against ASCII host names.
    let ascii_host = (!host.is_ascii()).then(|| idna::domain_to_ascii(host).ok()).flatten();
    let origin = format!("{scheme}://{}", ascii_host.as_deref().unwrap_or(host));
    let url = format!("{origin}{path}");
    let mut anonymous = if path.contains('?') {
        Invocation::with_hidden_url(&url)
    } else {
        Invocation { url: url.clone(), ..Invocation::default() }
    };
    if login.is_empty() {
        return Ok(vec![anonymous]);
    }
    // An `insteadOf` rule that did not match the URL with its credentials must not match it now.
    // The longest match wins, and this one changes nothing.
    anonymous.set(format!("url.{url}.insteadOf"), &url);

    let decode = |text| percent_decode_str(text).collect::<Vec<u8>>();
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (user, password) = (decode(user), decode(password));
    if user.iter().chain(&password).any(|byte| b"\0\r\n".contains(byte)) {
        return Err("the credentials in --policy-git have a line break or a NUL: remove it".into());
    }

    let mut given = anonymous.clone();
    // An empty value clears the list of helpers, so that none of the user's stores the password.
    given.set(format!("credential.{origin}.helper"), "");
    if user.is_empty() {
        // git ignores a helper's password if the user name is empty. It would send an extra header
        // to the target of a redirect too, so redirects are turned off.
        let header =
            format!("Authorization: Basic {}", BASE64_STANDARD.encode([b":", &*password].concat()));
        let repository = url.split('?').next().unwrap_or(&url);
        given.set(format!("http.{repository}.extraHeader"), header);
        given.set(format!("http.{repository}.followRedirects"), "false");
        return Ok(vec![given]);
    }
    // The helper is set for this origin alone, so the target of a redirect gets nothing from it.
    given.set(format!("credential.{origin}.helper"), CREDENTIAL_HELPER);
    given.set(format!("http.{origin}.proactiveAuth"), "none");
    given.variables = vec![
        ("SANDGATE_URL_USER", OsString::from_vec(user.clone())),
        ("SANDGATE_URL_PASSWORD", OsString::from_vec(password)),
    ];
    if login.contains(':') {
        return Ok(vec![given]);
    }
    // A user name alone is a token, or else an account whose password the user's helpers know.
    anonymous.set(format!("credential.{origin}.username"), OsString::from_vec(user));
    Ok(vec![given, anonymous])
}

impl Invocation {
    /// git passes a URL to `git-remote-http` as an argument, even one from its configuration. This
    /// alias starts that program with only a remote's name, and it then looks the URL up itself.
    fn with_hidden_url(url: &str) -> Self {
        let mut invocation = Self { url: "sandgate::policy".into(), ..Self::default() };
        invocation.set("remote.sandgate-policy.url".into(), url);
        invocation.set("protocol.sandgate.allow".into(), "user");
        let alias = "!f() { exec git remote-http sandgate-policy; }; f";
        invocation.set("alias.remote-sandgate".into(), alias);
        invocation
    }

    fn set(&mut self, key: String, value: impl Into<OsString>) {
        self.config.push((key, value.into()));
    }

    /// Adds the settings after those that the operator has put in the environment.
    fn configure(&self, git: &mut Command) {
        let count = std::env::var("GIT_CONFIG_COUNT").ok().and_then(|count| count.parse().ok());
        let inherited = usize::from(count.unwrap_or(0_u16));
        for (index, (key, value)) in (inherited..).zip(&self.config) {
            git.env(format!("GIT_CONFIG_KEY_{index}"), key)
                .env(format!("GIT_CONFIG_VALUE_{index}"), value)
                .env("GIT_CONFIG_COUNT", (index + 1).to_string());
        }
        git.envs(self.variables.iter().cloned());
    }
}
