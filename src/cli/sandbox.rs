//! `sandgate sandbox`

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use http::Method;
use serde_json::{Value, json};

use super::admin_client::AdminClient;
use super::{Format, Status, invalid, print, table};
use crate::authz::Sandbox;
use crate::secrets::read_secret;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,

    #[command(flatten)]
    admin: AdminClient,

    /// The admin API's bearer token
    #[arg(long, global = true, value_name = "FILE", env = "SANDGATE_ADMIN_TOKEN_FILE")]
    admin_token_file: Option<PathBuf>,

    #[arg(long, global = true, value_enum, default_value_t)]
    format: Format,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Register a sandbox, or renew or replace the one with this id
    #[command(group = clap::ArgGroup::new("place").required(true))]
    Add {
        #[arg(value_parser = Sandbox::parse_id)]
        id: Arc<str>,

        /// The profile that judges it
        #[arg(long, value_name = "NAME")]
        profile: String,

        /// Its network namespace: a path, or a name from `ip netns`
        #[arg(long, value_name = "PATH", group = "place")]
        netns: Option<PathBuf>,

        /// The address that it connects from
        #[arg(long, value_name = "ADDRESS", group = "place")]
        client: Option<IpAddr>,

        /// Remove it after this long
        #[arg(long, value_name = "DURATION")]
        ttl: Option<String>,
    },
    /// Remove a sandbox, and cut its connections
    Rm {
        #[arg(value_parser = Sandbox::parse_id)]
        id: Arc<str>,
    },
    /// List the sandboxes
    Ls,
}

pub fn run(args: &Args) -> Status {
    let reply = match send(args) {
        Ok(reply) => reply,
        Err(why) => return invalid(why),
    };
    match (args.format, reply["sandboxes"].as_array()) {
        _ if reply.is_null() => {}
        (Format::Json, _) => print(reply),
        (Format::Text, Some(sandboxes)) => print(listing(sandboxes)),
        (Format::Text, None) => print(listing(&[reply])),
    }
    Status::Success
}

fn send(args: &Args) -> Result<Value, String> {
    let path = args.admin_token_file.as_deref();
    let path = path.ok_or("the admin API needs its token: give --admin-token-file")?;
    let token = read_secret(path).map_err(|e| format!("cannot use {}: {e}", path.display()))?;
    let (method, route, body) = match &args.action {
        Action::Ls => (Method::GET, String::new(), String::new()),
        Action::Rm { id } => (Method::DELETE, format!("/{id}"), String::new()),
        Action::Add { id, profile, netns, client, ttl } => {
            let netns = netns.as_deref().map(locate);
            let body = json!({"profile": profile, "netns": netns, "client": client, "ttl": ttl});
            (Method::PUT, format!("/{id}"), body.to_string())
        }
    };
    args.admin.call(method, &format!("/v1/sandboxes{route}"), &token, body)
}

fn locate(netns: &Path) -> String {
    let path = match netns.components().count() {
        1 => Path::new("/run/netns").join(netns),
        _ => std::path::absolute(netns).unwrap_or_else(|_| netns.into()),
    };
    path.to_string_lossy().into()
}

fn listing(sandboxes: &[Value]) -> String {
    let row = |sandbox: &Value| {
        let place = if sandbox["netns"].is_null() { "client" } else { "netns" };
        ["id", "profile", "state", place, "expires", "error"]
            .map(|field| sandbox[field].as_str().unwrap_or("-").replace(char::is_control, "?"))
    };
    let heading = ["ID", "PROFILE", "STATE", "PLACE", "EXPIRES", "ERROR"].map(String::from);
    let rows: Vec<_> = [heading].into_iter().chain(sandboxes.iter().map(row)).collect();
    table(&rows, "")
}
