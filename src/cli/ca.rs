//! `sandgate ca`

use std::path::PathBuf;

use super::{Status, invalid, print};
use crate::secrets::CertificateAuthority;

#[derive(clap::Subcommand)]
pub enum Action {
    /// Write a new ca.pem and ca.key
    Init {
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
}

pub fn run(Action::Init { folder }: &Action) -> Status {
    let shown = folder.display();
    match CertificateAuthority::create_in(folder) {
        Ok(()) => {
            print(format_args!(
                "Give `serve --ca-dir {shown}`, and have sandboxes trust {}.",
                folder.join("ca.pem").display()
            ));
            Status::Success
        }
        Err(why) => invalid(format_args!("cannot make a CA in {shown}: {why}")),
    }
}
