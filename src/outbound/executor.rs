//! An executor for hyper's HTTP/2 tasks, which cancels them when their connection is dropped.
//!
//! Otherwise a revoked connection could go on sending from a background task.

use tokio_util::sync::{CancellationToken, DropGuard};

#[derive(Clone)]
pub struct ScopedExecutor(CancellationToken);

impl ScopedExecutor {
    /// The tasks end when the guard is dropped.
    pub fn new() -> (Self, DropGuard) {
        let token = CancellationToken::new();
        (Self(token.clone()), token.drop_guard())
    }
}

impl<Task: Future<Output: Send> + Send + 'static> hyper::rt::Executor<Task> for ScopedExecutor {
    fn execute(&self, task: Task) {
        tokio::spawn(self.0.clone().run_until_cancelled_owned(task));
    }
}
