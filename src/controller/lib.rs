//! `vramshare controller`: holds namespaces to their quotas, and makes the templates of pods that ask in one line.

mod cache;
mod decide;
mod edits;
mod lease;
mod metrics;
mod notices;
mod options;
mod reconcile;
mod table;
mod tolerant;
mod writes;

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use futures::{FutureExt, StreamExt, future};
use k8s_openapi::api::core::v1::Namespace;
use kube::Client;
use kube::api::ObjectMeta;
use kube::runtime::controller::{Action, applier};
use kube::runtime::reflector::{self, ObjectRef};
use kube::runtime::watcher::Event;

use cache::Watches;
use lease::Election;
use metrics::Metrics;
use notices::Notices;
pub use options::Options;
use reconcile::Pass;
use writes::Writes;

const AFTER_ERROR: Duration = Duration::from_secs(2);

pub struct Controller {
    client: Client,
    options: Options,
    election: Election,
    cache: cache::Shared,
    notices: Notices,
    metrics: Metrics,
}

impl Controller {
    pub fn new(client: Client, options: Options) -> Self {
        let election = Election::new(client.clone(), options.identity.clone());
        let (cache, notices, metrics) = Default::default();
        Self { client, options, election, cache, notices, metrics }
    }

    /// Stands by, then leads until `shutdown`. It fails if another takes over.
    pub async fn run(&self, shutdown: impl Future<Output = ()>) -> Result<()> {
        let lead = async {
            let follows_deposed = self.election.win().await;
            self.cache.send_modify(|cache| cache.follows_deposed = follows_deposed);
            tracing::info!(follows_deposed, "leading");
            let writes = self.writes("");
            // The cache is filled only now, so it holds all that the last leader wrote.
            tokio::select! {
                lost = self.election.keep() => lost,
                () = self.reconcile_all() => bail!("the watches have ended"),
                () = self.notices.send_all(&writes, &self.options.identity) => bail!("Events are no longer sent"),
            }
        };
        // The guard is never dropped, so nothing is written once the Lease is free.
        let resign = shutdown.then(|()| self.election.resign()).map(std::mem::forget);
        tokio::select! {
            outcome = lead => outcome,
            () = resign => Ok(()),
        }
    }

    /// The page of metrics, in the OpenMetrics format.
    pub fn metrics(&self) -> String {
        let cache = self.cache.borrow();
        let budgets = Vec::from_iter(cache.quotas.namespaces().flat_map(|namespace| cache.budgets(namespace)));
        self.metrics.encode(self.election.is_in_term() && cache.is_listed(), &budgets, &self.notices.waiting())
    }

    /// The unit of work is a namespace. kube's runtime merges the requests for one, and runs its passes one at a time.
    async fn reconcile_all(&self) {
        let (store, mut namespaces) = reflector::store();
        namespaces.apply_watcher_event(&Event::InitDone);
        let watches =
            Watches { client: &self.client, cache: &self.cache, options: &self.options, metrics: &self.metrics };
        // The runtime wants an object for each, of which only the name is read. So Namespaces need not be watched.
        let requests = watches.run().filter_map(|name| {
            let metadata = ObjectMeta { name: Some(name.clone()), ..Default::default() };
            let namespace = Namespace { metadata, ..Default::default() };
            let is_concerned = self.cache.borrow().concerns(&name);
            if is_concerned {
                namespaces.apply_watcher_event(&Event::Apply(namespace));
            } else {
                namespaces.apply_watcher_event(&Event::Delete(namespace));
                self.notices.set(&name, Vec::new());
            }
            future::ready(is_concerned.then(|| Ok::<_, Infallible>(ObjectRef::<Namespace>::new(&name))))
        });
        let reconcile = |namespace: Arc<Namespace>, _| {
            Box::pin(async move {
                Ok::<_, Infallible>(self.reconcile(namespace.metadata.name.as_deref().unwrap_or_default()).await)
            })
        };
        let passes =
            applier(reconcile, |_, never, _| match *never {}, Arc::new(()), store, requests, Default::default());
        pin!(passes).count().await;
    }

    async fn reconcile(&self, namespace: &str) -> Action {
        let pass =
            Pass { cache: &self.cache, notices: &self.notices, options: &self.options, writes: self.writes(namespace) };
        let delay = pass.run().await.unwrap_or_else(|error| {
            self.metrics.fail(format_args!("{error:#}"));
            Some(AFTER_ERROR)
        });
        delay.map_or_else(Action::await_change, Action::requeue)
    }

    fn writes<'a>(&'a self, namespace: &'a str) -> Writes<'a> {
        Writes { client: &self.client, election: &self.election, metrics: &self.metrics, namespace }
    }
}
