//! The daemon's long-lived tasks. One that ends or panics takes the daemon with it, and the kubelet starts a new one.

use anyhow::{Error, Result, anyhow};
use tokio::sync::watch;
use tokio::task::JoinSet;

#[derive(Default)]
pub struct Tasks(JoinSet<Error>);

impl Tasks {
    pub fn spawn(&mut self, name: &'static str, task: impl Future<Output = Result<()>> + Send + 'static) {
        self.0.spawn(async move {
            match task.await {
                Ok(()) => anyhow!("{name} has ended"),
                Err(error) => error.context(format!("{name} has failed")),
            }
        });
    }

    /// Waits for one to end, and says why it did.
    pub async fn first_to_end(&mut self) -> Error {
        match self.0.join_next().await {
            Some(Ok(error)) => error,
            Some(Err(panic)) => panic.into(),
            None => std::future::pending().await,
        }
    }
}

/// Makes a panic in any thread or request end the process, in every build.
pub fn abort_on_panic() {
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        print(panic);
        std::process::abort();
    }));
}

/// Runs what may stall on the disk or in NVML, off the one thread that serves calls.
pub async fn blocking<T: Send + 'static>(action: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(action).await?
}

/// Wakes the receivers only for a new value, and says whether it was one.
pub fn set_if_changed<T: PartialEq>(sender: &watch::Sender<T>, value: T) -> bool {
    sender.send_if_modified(|current| {
        let is_new = *current != value;
        if is_new {
            *current = value;
        }
        is_new
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn end_of(task: impl Future<Output = Result<()>> + Send + 'static) -> String {
        let mut tasks = Tasks::default();
        tasks.spawn("the bystander", std::future::pending());
        tasks.spawn("the watchdog", task);
        format!("{:#}", tasks.first_to_end().await)
    }

    #[tokio::test]
    async fn every_way_of_ending_is_noticed() {
        assert_eq!(end_of(async { Ok(()) }).await, "the watchdog has ended");
        assert_eq!(end_of(async { Err(anyhow!("no disk")) }).await, "the watchdog has failed: no disk");
        assert!(end_of(async { panic!("a bug") }).await.contains("a bug"));
    }
}
