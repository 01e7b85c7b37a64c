pub mod model;
pub mod policy;
#[cfg(test)]
mod sabotage;
