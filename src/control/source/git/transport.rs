//! Runs the git commands that contact the remote.
//!
//! Every user of the machine can read a process's arguments, so the credentials in the URL are
//! passed in git's environment instead.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::process::Command;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use percent_encoding::percent_decode_str;

use super::cleanup::remove_partial_downloads;
use super::repository::{GitError, Repository};

/// A credential helper (gitcredentials(7)) that reads the environment. `printf` is built into the
/// shell, so no process gets the values as arguments.
const CREDENTIAL_HELPER: &str = r#"!f() { test "$1" != get || printf 'username=%s\npassword=%s\n' "$SANDGATE_URL_USER" "$SANDGATE_URL_PASSWORD"; }; f"#;

/// The name under which `fetch` configures the remote.
const PARTIAL_REMOTE: &str = "sandgate-partial";

pub struct Transport {
    /// The ways to call git. If the remote refuses the credentials of one, the next is tried.
    attempts: Vec<Invocation>,
}

#[derive(Debug, thiserror::Error)]
pub enum UrlError {
    #[error(
        "--policy-git is not a valid URL. If its user name or password contains /, ? or #, \
         percent-encode that character"
    )]
    UnescapedDelimiter,
    #[error("--policy-git has a password, which git cannot use with {scheme}://. Remove it")]
    UnusablePassword { scheme: String },
    #[error("the credentials in --policy-git contain a line break or a NUL byte. Remove it")]
    ControlCharacter,
}

/// The URL, configuration and environment with which git is called.
#[derive(Clone, Default)]
struct Invocation {
    /// The URL that git gets as an argument.
    url: String,
    config: Vec<(String, OsString)>,
    variables: Vec<(&'static str, OsString)>,
}

/// Whether a fetch tells the server which commits the repository has.
#[derive(Clone, Copy, PartialEq)]
pub enum Negotiation {
    Normal,
    /// The server then assumes that the repository has nothing, not even the blobs of those commits.
    Skip,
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
    pub fn new(url: &str) -> Result<Self, UrlError> {
        let (scheme, rest) = url.split_once("://").unwrap_or_default();
        let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let (userinfo, host) = authority.rsplit_once('@').unwrap_or(("", authority));
        let attempts = match scheme {
            "http" | "https" => {
                // Such a URL usually has a password with a `/` in it, which git takes for a path.
                if url::Url::parse(url).is_err() && path.contains('@') {
                    return Err(UrlError::UnescapedDelimiter);
                }
                http_attempts(scheme, userinfo, host, path)?
            }
            // git never asks a credential helper for an FTP password.
            "ftp" | "ftps" if !userinfo.is_empty() => vec![Invocation::with_hidden_url(url)],
            "ssh" | "git+ssh" | "ssh+git" | "git" if userinfo.contains(':') => {
                return Err(UrlError::UnusablePassword { scheme: scheme.into() });
            }
            _ => vec![Invocation::with_url(url)],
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
    ) -> Result<Vec<u8>, GitError> {
        Self::run_attempts(&self.attempts, repository, command, refs, deadline)
    }

    /// Runs `git fetch`, and asks the server to leave out every blob that is not in `refs`. A server
    /// that does not support this filter ignores it.
    pub fn fetch(
        &self,
        repository: &Repository,
        flags: &[&str],
        refs: &[&str],
        negotiation: Negotiation,
        deadline: Deadline,
    ) -> Result<(), GitError> {
        let attempts: Vec<_> =
            self.attempts.iter().map(|attempt| attempt.for_partial_fetch(negotiation)).collect();
        let command =
            ["fetch", "--quiet", "--no-tags", "--no-write-fetch-head", "--filter=blob:none"];
        let result =
            Self::run_attempts(&attempts, repository, &[&command, flags].concat(), refs, deadline);
        if result.is_err() {
            remove_partial_downloads(repository.path());
        }
        result.map(drop)
    }

    fn run_attempts(
        attempts: &[Invocation],
        repository: &Repository,
        command: &[&str],
        refs: &[&str],
        deadline: Deadline,
    ) -> Result<Vec<u8>, GitError> {
        let mut result = Err(GitError::Io(std::io::ErrorKind::InvalidInput.into()));
        for attempt in attempts {
            let mut git = repository.git();
            attempt.configure(&mut git);
            // The test for refused credentials below reads git's message in English.
            git.env("LC_ALL", "C").args(command).args(["--", &attempt.url]).args(refs);
            let remaining = deadline.timeout.saturating_sub(deadline.start.elapsed());
            result = repository.execute(&mut git, b"", remaining);
            match &result {
                Err(GitError::Timeout(_)) => return Err(GitError::Timeout(deadline.timeout)),
                Err(GitError::Failed { stderr }) if stderr.contains("Authentication failed") => {}
                _ => break,
            }
        }
        result
    }
}

/// Returns the invocations that pass an HTTP URL's credentials to git outside its arguments.
fn http_attempts(
    scheme: &str,
    userinfo: &str,
    host: &str,
    path: &str,
) -> Result<Vec<Invocation>, UrlError> {
    // git matches its settings only against ASCII host names.
    let ascii_host = (!host.is_ascii()).then(|| idna::domain_to_ascii(host).ok()).flatten();
    let origin = format!("{scheme}://{}", ascii_host.as_deref().unwrap_or(host));
    let url = format!("{origin}{path}");
    let mut without_credentials = if path.contains('?') {
        Invocation::with_hidden_url(&url)
    } else {
        Invocation::with_url(&url)
    };
    if userinfo.is_empty() {
        return Ok(vec![without_credentials]);
    }
    // An `insteadOf` rule that did not match the URL with its credentials must not match it now.
    // The longest match wins, and this one changes nothing.
    without_credentials.set(format!("url.{url}.insteadOf"), &url);

    let decode = |text| percent_decode_str(text).collect::<Vec<u8>>();
    let (user, password) = userinfo.split_once(':').unwrap_or((userinfo, ""));
    let user = decode(user);
    let password = decode(password);
    if user.iter().chain(&password).any(|byte| b"\0\r\n".contains(byte)) {
        return Err(UrlError::ControlCharacter);
    }

    let mut authenticated = without_credentials.clone();
    // An empty value clears the list of helpers, so that no other helper stores the password.
    authenticated.set(format!("credential.{origin}.helper"), "");
    if user.is_empty() {
        // git ignores a helper's password if the user name is empty. It would send an extra header
        // to the target of a redirect too, so redirects are turned off.
        let header =
            format!("Authorization: Basic {}", BASE64_STANDARD.encode([b":", &*password].concat()));
        let repository = url.split('?').next().unwrap_or(&url);
        authenticated.set(format!("http.{repository}.extraHeader"), header);
        authenticated.set(format!("http.{repository}.followRedirects"), "false");
        return Ok(vec![authenticated]);
    }
    // The helper is set for this origin alone, so the target of a redirect gets nothing from it.
    authenticated.set(format!("credential.{origin}.helper"), CREDENTIAL_HELPER);
    authenticated.set(format!("http.{origin}.proactiveAuth"), "none");
    authenticated.variables = vec![
        ("SANDGATE_URL_USER", OsString::from_vec(user.clone())),
        ("SANDGATE_URL_PASSWORD", OsString::from_vec(password)),
    ];
    if userinfo.contains(':') {
        return Ok(vec![authenticated]);
    }
    // A user name alone is either a token, or a name whose password another helper has stored.
    without_credentials.set(format!("credential.{origin}.username"), OsString::from_vec(user));
    Ok(vec![authenticated, without_credentials])
}

impl Invocation {
    fn with_url(url: &str) -> Self {
        Self { url: url.into(), ..Self::default() }
    }

    /// Keeps the whole URL out of every process's arguments.
    ///
    /// git passes a URL to `git-remote-http` as an argument, even one from its configuration. This
    /// alias starts that program with only a remote's name, and it then looks the URL up itself.
    fn with_hidden_url(url: &str) -> Self {
        let mut invocation = Self::with_url("sandgate::policy");
        invocation.set("remote.sandgate-policy.url".into(), url);
        invocation.set("protocol.sandgate.allow".into(), "user");
        let alias = "!f() { exec git remote-http sandgate-policy; }; f";
        invocation.set("alias.remote-sandgate".into(), alias);
        invocation
    }

    /// Makes the URL a promisor remote for one command, as a filter requires. That
    /// is not saved in the repository, so no other command can fetch a missing object by itself.
    fn for_partial_fetch(&self, negotiation: Negotiation) -> Self {
        let mut invocation = Self { url: PARTIAL_REMOTE.into(), ..self.clone() };
        invocation.set(format!("remote.{PARTIAL_REMOTE}.url"), &self.url);
        invocation.set(format!("remote.{PARTIAL_REMOTE}.promisor"), "true");
        invocation.set(format!("remote.{PARTIAL_REMOTE}.partialCloneFilter"), "blob:none");
        if negotiation == Negotiation::Skip {
            invocation.set("fetch.negotiationAlgorithm".into(), "noop");
        }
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
