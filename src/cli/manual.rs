//! `sandgate completions` and `sandgate man`

use std::fs;
use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;

use super::{Cli, Status, invalid, print_whole};

pub fn completions(shell: Shell) -> Status {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "sandgate", &mut script);
    print_whole(script)
}

pub fn pages(folder: Option<&Path>) -> Status {
    let mut page = Vec::new();
    let written = match folder {
        Some(folder) => fs::create_dir_all(folder)
            .and_then(|()| clap_mangen::generate_to(Cli::command(), folder)),
        None => clap_mangen::Man::new(Cli::command()).render(&mut page),
    };
    written.map_or_else(
        |error| invalid(format_args!("cannot write the pages: {error}")),
        |()| print_whole(page),
    )
}
