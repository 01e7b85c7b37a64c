//! `sandgate man` generates manual pages from the definition of the command line.

use std::fs;
use std::path::{Path, PathBuf};

use super::output::{Status, invalid_input, print_document};

/// Print the main manual page, or write all manual pages to a folder
#[derive(clap::Args)]
pub struct Args {
    /// Folder in which to write one page for each command
    folder: Option<PathBuf>,
}

pub fn run(args: &Args, cli: clap::Command) -> Status {
    match &args.folder {
        Some(folder) => write_pages(cli, folder),
        None => print_main_page(cli),
    }
}

fn write_pages(cli: clap::Command, folder: &Path) -> Status {
    match fs::create_dir_all(folder).and_then(|()| clap_mangen::generate_to(cli, folder)) {
        Ok(()) => Status::Success,
        Err(error) => invalid_input(format_args!(
            "cannot write the manual pages to {}: {error}",
            folder.display()
        )),
    }
}

fn print_main_page(cli: clap::Command) -> Status {
    let mut page = Vec::new();
    match clap_mangen::Man::new(cli).render(&mut page) {
        Ok(()) => print_document(page),
        Err(error) => invalid_input(format_args!("cannot generate the manual page: {error}")),
    }
}
