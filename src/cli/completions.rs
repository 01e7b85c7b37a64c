//! `sandgate completions` generates a completion script from the definition of the command line.

use clap_complete::Shell;

use super::output::{Status, print_document};

/// Print a tab-completion script for a shell
#[derive(clap::Args)]
pub struct Args {
    /// Shell to print the script for
    shell: Shell,
}

pub fn run(args: &Args, mut cli: clap::Command) -> Status {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut cli, "sandgate", &mut script);
    print_document(script)
}
