//! Leader election. Two leaders would each grant the same room, so every step is a compare-and-swap, and a leader that
//! cannot renew stops writing well before another may begin.

use std::time::Duration;

use anyhow::{Result, bail};
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta};
use k8s_openapi::jiff::Timestamp;
use kube::{Api, Client};
use tokio::sync::{RwLock, RwLockReadGuard, watch};
use tokio::time::{Instant, sleep, timeout};
use vramshare_api::quota::CONTROLLER as LEASE;

/// Another takes over once it has seen the Lease unchanged for this long, by its own clock.
const DURATION: Duration = Duration::from_secs(15);
/// Writes may begin for this long after a renewal began.
const TERM: Duration = Duration::from_secs(8);
/// The longest that a request may take. With [`TERM`] it stays below [`DURATION`].
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const RENEWAL: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_secs(1);

pub struct Election {
    api: Api<Lease>,
    identity: String,
    term_end: watch::Sender<Instant>,
    writes: RwLock<()>,
}

impl Election {
    pub fn new(client: Client, identity: String) -> Self {
        let term_end = watch::Sender::new(Instant::now());
        Self { api: Api::default_namespaced(client), identity, term_end, writes: RwLock::default() }
    }

    /// Says whether it deposed another. A restarted container takes its own Lease back at once.
    pub async fn win(&self) -> bool {
        let (mut seen, mut is_taken, mut deposes) = ((None, Instant::now()), false, false);
        loop {
            let attempt = async {
                let lease = self.api.get_opt(LEASE).await?.unwrap_or_default();
                if lease.metadata.resource_version != seen.0 {
                    seen = (lease.metadata.resource_version.clone(), Instant::now());
                }
                // The holder of a Lease that has been deleted does not know that yet.
                if lease.metadata.resource_version.is_some() {
                    is_taken = holder(&lease).is_some_and(|it| it != self.identity);
                }
                let is_free = !is_taken || seen.1.elapsed() > DURATION;
                if is_free {
                    deposes |= is_taken;
                    self.hold(lease).await?;
                }
                Ok(is_free)
            };
            if ask(attempt).await == Some(true) {
                return deposes;
            }
            sleep(POLL).await;
        }
    }

    /// Renews the Lease, through outages too, and ends once someone else has touched it.
    pub async fn keep(&self) -> Result<()> {
        loop {
            sleep(RENEWAL).await;
            match ask(self.api.get_opt(LEASE)).await {
                Some(Some(lease)) if holder(&lease) == Some(&self.identity) => drop(ask(self.hold(lease)).await),
                Some(_) => bail!("the Lease {LEASE} is no longer this controller's"),
                None => {}
            }
        }
    }

    /// Waits until a write may begin. Keep the guard until it has ended.
    pub async fn permit(&self) -> RwLockReadGuard<'_, ()> {
        let _ = self.term_end.subscribe().wait_for(|end| Instant::now() < *end).await;
        self.writes.read().await
    }

    pub fn is_in_term(&self) -> bool {
        Instant::now() < *self.term_end.borrow()
    }

    /// Lets the writes that have begun end, and frees the Lease. No write begins while the guard is kept.
    pub async fn resign(&self) -> impl Sized {
        let no_writes = self.writes.write().await;
        ask(async {
            let mut lease = self.api.get(LEASE).await?;
            if holder(&lease) == Some(&self.identity) {
                lease.spec = None;
                self.api.replace(LEASE, &Default::default(), &lease).await?;
            }
            Ok(())
        })
        .await;
        no_writes
    }

    async fn hold(&self, old: Lease) -> kube::Result<()> {
        let start = Instant::now();
        let spec = LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(DURATION.as_secs() as i32),
            renew_time: Some(MicroTime(Timestamp::now())),
            ..Default::default()
        };
        let lease = Lease { metadata: ObjectMeta { name: Some(LEASE.into()), ..old.metadata }, spec: Some(spec) };
        match lease.metadata.resource_version {
            Some(_) => self.api.replace(LEASE, &Default::default(), &lease).await?,
            None => self.api.create(&Default::default(), &lease).await?,
        };
        self.term_end.send_replace(start + TERM);
        Ok(())
    }
}

fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}

async fn ask<T>(request: impl Future<Output = kube::Result<T>>) -> Option<T> {
    let answer = timeout(REQUEST_TIMEOUT, request).await.map_err(anyhow::Error::from).and_then(|it| Ok(it?));
    answer.inspect_err(|error| tracing::warn!("cannot use the Lease {LEASE}: {error}")).ok()
}
