//! `sandgate run`

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::Status;
use super::gate_args::{GateArgs, report};
use crate::authz::Sandbox;
use crate::control::source::{FileWatcher, Listing};
use crate::control::{Error, Settings, source};
use crate::launcher;
use crate::launcher::{Job, RunProxy};
use crate::model::parse_interval;
use crate::policy::{DEFAULT_PROFILE, FlagOverrides, Policy};
use crate::secrets::SecretStore;
use crate::telemetry::{append_to, console};

#[derive(clap::Args)]
pub struct Args {
    /// A policy file, or a folder of them [default: deny everything]
    #[arg(long, value_name = "PATH")]
    policy: Option<PathBuf>,

    /// The profile that judges the command
    #[arg(long, value_name = "NAME", default_value = DEFAULT_PROFILE)]
    profile: String,

    /// One more allow rule: HOST[:PORT], or the long form in braces; repeatable
    #[arg(long, value_name = "RULE")]
    allow: Vec<String>,

    /// Let unlisted hosts through, and end by printing the rules that would allow them
    #[arg(long)]
    observe: bool,

    /// Reload the policy when it changes
    #[arg(long, requires = "policy")]
    watch: bool,

    /// End the command and all that it started after this long, with status 124
    #[arg(long, value_name = "DURATION", value_parser = parse_interval)]
    timeout: Option<Duration>,

    /// The file to append the audit log to [default: none]
    #[arg(long, value_name = "FILE")]
    audit_log: Option<PathBuf>,

    #[command(flatten)]
    gate: GateArgs,

    /// The command, and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> u8 {
    match prepare(args) {
        Ok((job, proxy)) => launcher::launch(&job, |link| {
            let status = proxy
                .serve(link)
                .map_or_else(|error| report(&error, Status::NoSandbox), |()| Status::Success);
            console::flush();
            status as u8
        }),
        Err(error) => report(&error, Status::NoSandbox) as u8,
    }
}

fn prepare(args: Args) -> Result<(Job, RunProxy), Error> {
    let watched = args.policy.as_deref().filter(|_| args.watch).map(launcher::watchable);
    let mut watcher = watched.transpose().map_err(Error::Setup)?.as_deref().map(FileWatcher::new);
    let written = match (&mut watcher, &args.policy) {
        (Some(watcher), _) => watcher.first()?,
        (None, Some(path)) => source::load(path)?,
        (None, None) => Arc::new(Policy::empty()),
    };
    let profile = written.require_profile(&args.profile).map_err(Error::Setup)?.name.clone();
    let overrides =
        FlagOverrides { profile: args.profile, allow: args.allow, is_observing: args.observe };
    let policy = source::with_overrides(written, &overrides)?;

    let protected = protected(args.policy.as_deref(), args.audit_log.as_deref())?;
    let mut command = args.command.into_iter();
    let program = command.next().unwrap_or_default();
    let secrets: Vec<_> = policy.secrets().values().cloned().collect();
    // Only these are hidden from the command, so no reload may name another.
    let store = Arc::new(SecretStore::pinned(secrets.clone()));
    let settings = Settings { secrets: store, ..args.gate.settings(args.audit_log, true)? };
    let is_inspected = args.watch || policy.rule_needing_ca().is_some();
    let job = Job {
        program,
        arguments: command.collect(),
        timeout: args.timeout,
        protected,
        secrets,
        is_inspected,
    };
    let sandbox = Sandbox::new(format!("run-{}", std::process::id()).into(), Some(profile));
    Ok((job, RunProxy { is_inspected, settings, sandbox, policy, watcher, overrides }))
}

/// The real paths of the policy and the log. A pipe or a terminal has nothing to protect.
fn protected(policy: Option<&Path>, audit_log: Option<&Path>) -> Result<Vec<PathBuf>, Error> {
    if let Some(path) = audit_log {
        if path == Path::new("-") {
            return Err(Error::Setup(
                "standard output is the command's: give --audit-log a file".into(),
            ));
        }
        if !path.exists() {
            append_to(path).map_err(|error| Error::unwritable_log(path, &error))?;
        }
    }
    let is_stored = |path: &PathBuf| path.is_file() || path.is_dir();
    let given = policy.into_iter().chain(audit_log).filter_map(|path| path.canonicalize().ok());
    let mut paths: Vec<_> = given.filter(is_stored).collect();
    // A link in a policy folder may lead out of it.
    let files = policy
        .and_then(|path| Listing::of(path).ok())
        .into_iter()
        .flat_map(|listing| listing.files);
    let outside: Vec<_> = files
        .map(|file| file.path)
        .filter(|file| !paths.iter().any(|path| file.starts_with(path)))
        .collect();
    paths.extend(outside.into_iter().filter(is_stored));
    Ok(paths)
}
