//! `sandgate import`

use std::fs;
use std::path::PathBuf;

use super::{Status, print_whole};
use crate::policy::Source;
use crate::review::import;
use crate::telemetry::console;

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_enum)]
    format: Format,

    file: PathBuf,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// An ACL in YAML
    Smokescreen,
    /// The file of a `dstdomain` ACL
    Squid,
}

pub fn run(args: &Args) -> Status {
    let name = args.file.to_string_lossy();
    let bytes = fs::read(&args.file).map_err(|error| format!("cannot read {name}: {error}"));
    let (policy, findings) =
        match (bytes.and_then(|bytes| Source::decode(&name, &bytes)), args.format) {
            (Ok(source), Format::Smokescreen) => import::from_smokescreen(source),
            (Ok(source), Format::Squid) => import::from_squid(source),
            (Err(why), _) => {
                console::error(why);
                return Status::Finding;
            }
        };
    findings.0.iter().for_each(|finding| console::print(finding.render()));
    policy.map_or(Status::Finding, print_whole)
}
