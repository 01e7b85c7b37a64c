//! `sandgate run`, as an ordinary user.

mod clients;
mod confinement;
mod network;
mod process;
