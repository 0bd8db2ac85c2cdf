//! Puts the hook's refusals in their pods' Events.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::watch;
use vramshare_api::report::{EventDetails, FIX_SEPARATOR, Reason};
use vramshare_core::claims::Claims;
use vramshare_enforce::container::ContainerName;
use vramshare_enforce::refusal::{self, Refusal};

use crate::events::{Events, Notice};

const LOOK_EVERY: Duration = Duration::from_secs(2);
/// A pod is told again after this, however often it restarts meanwhile.
const REPEAT_AFTER: Duration = Duration::from_secs(600);

pub async fn run(run_directory: PathBuf, mut claims: watch::Receiver<Claims>, events: Events) -> Result<()> {
    let mut told: HashMap<(String, String), Instant> = HashMap::new();
    loop {
        told.retain(|_, when| when.elapsed() < REPEAT_AFTER);
        // The run directory is in memory, so this does not stall.
        let refusals = refusal::take_all(&run_directory).inspect_err(|error| tracing::debug!("{error:#}"));
        for Refusal { container, message } in refusals.unwrap_or_default() {
            told.entry((container.pod_uid.clone(), message.clone())).or_insert_with(|| {
                events.on_pod(&container.namespace, &container.pod, &container.pod_uid, notice(&container, &message));
                Instant::now()
            });
        }
        claims.wait_for(|claims| !claims.is_empty()).await?;
        tokio::time::sleep(LOOK_EVERY).await;
    }
}

fn notice(container: &ContainerName, message: &str) -> Notice {
    let (cause, fix) = message.split_once(FIX_SEPARATOR).map_or((message, None), |(cause, fix)| (cause, Some(fix)));
    Notice {
        reason: Reason::GpuStartRefused,
        message: format!("Container {:?} was not started: {message}", container.container),
        details: EventDetails { gpu: None, cause: Some(cause.into()), fix: fix.map(String::from) },
    }
}
