//! The flags of `serve` that follow a Git repository.

use std::path::PathBuf;
use std::time::Duration;

use crate::control::source::Remote;
use crate::model::parse_interval;

#[derive(clap::Args)]
#[command(next_help_heading = "Following a Git repository")]
pub struct GitArgs {
    /// The repository that holds the policy. If the URL has credentials, use the variable
    #[arg(long, value_name = "URL", env = "SANDGATE_POLICY_GIT", hide_env_values = true)]
    #[arg(conflicts_with = "policy")]
    policy_git: Option<String>,

    /// The branch or tag, such as main, refs/heads/main or refs/tags/v1 [default: the repository's HEAD]
    #[arg(long, value_name = "REF", env = "SANDGATE_GIT_REF", requires = "policy_git")]
    #[arg(value_parser = parse_reference)]
    git_ref: Option<String>,

    /// The policy's file or folder [default: the repository's root]
    #[arg(long, value_name = "PATH", env = "SANDGATE_GIT_PATH", requires = "policy_git")]
    git_path: Option<PathBuf>,

    /// How often to fetch
    #[arg(long, value_name = "DURATION", env = "SANDGATE_GIT_INTERVAL", default_value = "30s")]
    #[arg(value_parser = parse_interval)]
    git_interval: Duration,

    /// How long a fetch may take
    #[arg(long, value_name = "DURATION", env = "SANDGATE_GIT_TIMEOUT", default_value = "30s")]
    #[arg(value_parser = parse_interval)]
    git_timeout: Duration,

    /// Take only commits signed by these keys: SSH public keys, or armoured OpenPGP ones
    #[arg(long, value_name = "FILE", env = "SANDGATE_GIT_VERIFY", requires = "policy_git")]
    git_verify: Option<PathBuf>,

    /// Follow a force-push, or a tag that is moved back
    #[arg(long, env = "SANDGATE_GIT_ALLOW_REWRITES")]
    git_allow_rewrites: bool,
}

impl GitArgs {
    pub fn remote(self) -> Option<Remote> {
        Some(Remote {
            url: self.policy_git?,
            reference: self.git_ref.unwrap_or("HEAD".into()),
            path: self.git_path.unwrap_or_default(),
            interval: self.git_interval,
            timeout: self.git_timeout,
            signers: self.git_verify,
            follows_rewrites: self.git_allow_rewrites,
        })
    }
}

fn parse_reference(text: &str) -> Result<String, &'static str> {
    let is_name = !text.is_empty() && !text.contains([':', '*', '^', '~', ' ']);
    is_name.then(|| text.into()).ok_or("write the name of one branch or tag, such as main")
}
