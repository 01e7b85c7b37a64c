//! `sandgate import` reads another proxy's allowlist, and converts it with `review::import`.

use std::fs;
use std::path::PathBuf;

use super::output::{Status, print_document, print_findings};
use crate::policy::Source;
use crate::review::import;
use crate::telemetry::console;

/// Convert a Smokescreen or Squid allowlist to a policy
///
/// The policy is printed to standard output. An entry that cannot be converted is left out, with a
/// warning. The exit status is 1 if the file is invalid or cannot be read.
#[derive(clap::Args)]
pub struct Args {
    /// Format of the file
    #[arg(value_enum)]
    format: Format,

    /// File to convert
    file: PathBuf,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// A Smokescreen ACL, in YAML
    Smokescreen,
    /// The file of a Squid `dstdomain` ACL, with one domain on each line
    Squid,
}

pub fn run(args: &Args) -> Status {
    let name = args.file.to_string_lossy();
    let bytes = match fs::read(&args.file) {
        Ok(bytes) => bytes,
        Err(error) => {
            console::error(format_args!("cannot read {name}: {error}"));
            return Status::Failure;
        }
    };
    let source = match Source::decode(&name, &bytes) {
        Ok(source) => source,
        Err(error) => {
            console::error(error);
            return Status::Failure;
        }
    };
    let (policy, findings) = match args.format {
        Format::Smokescreen => import::from_smokescreen(source),
        Format::Squid => import::from_squid(source),
    };
    print_findings(&findings);
    policy.map_or(Status::Failure, print_document)
}
