//! Looks for credentials. It reports their names, and never their values.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::{Finding, none_of};

const MAX_FILE_LEN: u64 = 1 << 20;
const MIN_SECRET_LEN: usize = 8;
const MIN_TOKEN_LEN: usize = 20;

const NAME_ENDINGS: [&str; 9] = [
    "TOKEN",
    "SECRET",
    "PASSWORD",
    "PASSWD",
    "API_KEY",
    "APIKEY",
    "ACCESS_KEY",
    "SECRET_KEY",
    "PRIVATE_KEY",
];
const TOKEN_PREFIXES: [&str; 14] = [
    "AKIA",
    "ASIA",
    "AIza",
    "ghp_",
    "gho_",
    "ghs_",
    "ghu_",
    "github_pat_",
    "glpat-",
    "hf_",
    "npm_",
    "sk-",
    "xoxb-",
    "xoxp-",
];

/// Files below the home folder, each with the text that shows it to hold a credential.
const HOME_FILES: [(&str, &[&str]); 11] = [
    (".aws/credentials", &["aws_secret_access_key"]),
    (".azure/msal_token_cache.json", &["secret"]),
    (".cargo/credentials.toml", &["token"]),
    (".config/gcloud/application_default_credentials.json", &["refresh_token", "private_key"]),
    (".config/gh/hosts.yml", &["oauth_token"]),
    (".docker/config.json", &["\"auth\"", "identitytoken"]),
    (".git-credentials", &["@"]),
    (".kube/config", &["token", "client-key"]),
    (".netrc", &["password"]),
    (".npmrc", &["_auth", "_password"]),
    (".pypirc", &["password"]),
];
const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";

pub fn in_environment() -> Finding {
    let variables =
        env::vars_os().map(|(name, value)| (name.to_string_lossy().into_owned(), value));
    let found = variables.filter(|(name, value)| is_secret(name, &value.to_string_lossy()));
    none_of(found.map(|(name, _)| name).collect(), "no variable looks like a credential")
}

pub fn in_files() -> Finding {
    let mut found: Vec<PathBuf> = Vec::new();
    let mut look = |path: PathBuf, is_telling: &dyn Fn(&str) -> bool| {
        found.extend(read_start(&path).is_some_and(|text| is_telling(&text)).then_some(path));
    };
    if let Some(home) = env::home_dir() {
        for (file, signs) in HOME_FILES {
            look(home.join(file), &|text| signs.iter().any(|sign| text.contains(sign)));
        }
        for key in fs::read_dir(home.join(".ssh")).into_iter().flatten().flatten() {
            look(key.path(), &|text| text.contains("PRIVATE KEY"));
        }
    }
    look(SERVICE_ACCOUNT.into(), &|text| !text.is_empty());
    look(".env".into(), &|text| {
        let mut settings = text.lines().filter_map(|line| line.split_once('='));
        settings.any(|(name, value)| is_secret(name.trim(), value.trim_matches([' ', '"', '\''])))
    });
    none_of(
        found.iter().map(|path| path.display().to_string()).collect(),
        "none of the usual credential files can be read",
    )
}

fn is_secret(name: &str, value: &str) -> bool {
    let name = name.to_uppercase();
    // A proxy's credential is the sandbox's own name tag, and opens nothing more.
    if name.ends_with("_PROXY") {
        return false;
    }
    let authority = value.split_once("://").and_then(|(_, rest)| rest.split('/').next());
    (value.len() >= MIN_SECRET_LEN && NAME_ENDINGS.iter().any(|ending| name.ends_with(ending)))
        || (value.len() >= MIN_TOKEN_LEN
            && TOKEN_PREFIXES.iter().any(|prefix| value.starts_with(prefix)))
        || value.contains("PRIVATE KEY-----")
        || authority
            .and_then(|authority| authority.split_once('@'))
            .is_some_and(|(who, _)| who.contains(':'))
}

fn read_start(path: &Path) -> Option<String> {
    let mut bytes = Vec::new();
    // Opening a pipe would wait for ever.
    let file = fs::File::open(Some(path).filter(|path| path.is_file())?).ok()?;
    file.take(MAX_FILE_LEN).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into())
}
