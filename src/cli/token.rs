//! `sandgate token`

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::{Status, invalid, print};
use crate::authz::{Sandbox, Token};
use crate::control::read_token_key;
use crate::model::parse_interval;
use crate::policy::is_profile_name;
use crate::telemetry::console;

/// RFC 1929 §2.
const MAX_SOCKS_PASSWORD_LEN: usize = 255;

#[derive(clap::Args)]
pub struct Args {
    /// The key, as given to `serve --token-key-file`
    #[arg(long, value_name = "FILE")]
    key_file: PathBuf,

    /// The profile that judges the bearer
    #[arg(long, value_name = "NAME", value_parser = parse_profile)]
    profile: Arc<str>,

    /// The bearer's name in the audit log
    #[arg(long, value_name = "ID", value_parser = Sandbox::parse_id)]
    sandbox: Arc<str>,

    /// How long the token works
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = parse_interval)]
    ttl: Duration,
}

pub fn run(Args { key_file, profile, sandbox, ttl }: Args) -> Status {
    let token = Token { sandbox, profile, expires: SystemTime::now() + ttl };
    match read_token_key(&key_file).and_then(|key| key.sign(&token).map_err(|e| e.to_string())) {
        Ok(signed) => {
            if signed.len() > MAX_SOCKS_PASSWORD_LEN {
                console::warn("the token is too long for SOCKS5: to use that, shorten the id");
            }
            print(signed);
            Status::Success
        }
        Err(why) => invalid(why),
    }
}

fn parse_profile(name: &str) -> Result<Arc<str>, &'static str> {
    let name = is_profile_name(name).then(|| name.into());
    name.ok_or("a profile's name is 1 to 63 letters, digits, `-`, `_` or `.`")
}
