//! Adds the step that failed to a system call's error, since "Invalid argument" alone helps nobody.

use std::fmt::Display;
use std::io;

pub trait IoContext<T> {
    /// Rewords an error as "cannot ACTION: ERROR", and keeps its kind.
    fn context(self, action: impl Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> IoContext<T> for Result<T, E> {
    fn context(self, action: impl Display) -> io::Result<T> {
        self.map_err(|error| {
            let error = error.into();
            io::Error::new(error.kind(), format!("cannot {action}: {error}"))
        })
    }
}
