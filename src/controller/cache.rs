//! What the controller knows of the cluster, and the watches that keep it so.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::sync::OnceLock;
use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt};
use k8s_openapi::api::core::v1::ResourceQuota;
use k8s_openapi::api::resource::v1::{DeviceClass, ResourceClaim, ResourceClaimTemplate, ResourceSlice};
use k8s_openapi::jiff::Timestamp;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use vramshare_api::DRIVER;
use vramshare_api::quota::{self, Budget, Key};

use crate::decide::admit::Team;
use crate::decide::claim::Claim;
use crate::decide::fleet::{self, Class, Devices, Fleet};
use crate::decide::pod::Pod;
use crate::decide::templates::MANAGED_BY;
use crate::metrics::Metrics;
use crate::options::Options;
use crate::table::Table;
use crate::tolerant::Tolerant;

/// A page is decoded whole, so this bounds the memory that a list takes.
pub const PAGE_SIZE: u32 = 200;
const RETRY_PAUSE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Cache {
    pub quotas: Table<Vec<Budget>>,
    pub pods: Table<Pod>,
    pub claims: Table<Claim>,
    /// When each was made.
    pub templates: Table<Timestamp>,
    slices: Table<Devices>,
    classes: Table<Class>,
    /// See [`Team::departed`]. By namespace.
    pub departed: BTreeMap<String, Vec<Pod>>,
    /// Whether the last leader's Lease ran out, so that it may still be alive.
    pub follows_deposed: bool,
    /// The namespaces with a quota in which its patches could still land.
    pub unfenced: BTreeSet<String>,
    fleet: OnceLock<Fleet>,
}

/// Waiters are woken by every change.
pub type Shared = tokio::sync::watch::Sender<Cache>;
/// The namespaces that an event concerns.
type Touched = BTreeSet<String>;

impl Cache {
    pub fn is_listed(&self) -> bool {
        let Self { quotas, pods, claims, templates, slices, classes, .. } = self;
        [quotas.is_listed, pods.is_listed, claims.is_listed, templates.is_listed, slices.is_listed, classes.is_listed]
            == [true; 6]
    }

    pub fn team(&self, namespace: &str) -> Team<'_> {
        Team {
            budgets: self.budgets(namespace).collect(),
            pods: self.pods.within(namespace).collect(),
            departed: self.departed.get(namespace).into_iter().flatten().collect(),
            claims: self.claims.within(namespace).collect(),
        }
    }

    pub fn budgets(&self, namespace: &str) -> impl Iterator<Item = &Budget> + use<'_> {
        self.quotas.within(namespace).flat_map(|(_, budgets)| budgets)
    }

    pub fn fleet(&self) -> &Fleet {
        self.fleet.get_or_init(|| {
            let classes = self.classes.within("").map(|(name, class)| (name.into(), class.clone()));
            Fleet::new(self.slices.within("").map(|(_, devices)| devices), classes.collect())
        })
    }

    /// Whether there can be anything to do in it.
    pub fn concerns(&self, namespace: &str) -> bool {
        self.budgets(namespace).next().is_some()
            || self.pods.within(namespace).next().is_some()
            || self.templates.within(namespace).next().is_some()
            || self.departed.contains_key(namespace)
    }

    fn apply_pod(&mut self, event: Event<k8s_openapi::api::core::v1::Pod>) -> Touched {
        let change = self.pods.apply(event, Pod::of);
        for (namespace, name, pod) in change.old {
            let stays = self.pods.get(&namespace, &name).is_some_and(|row| row.summary.uid == pod.uid);
            // It may have been released, and bound, between two lists.
            if !stays && !pod.extended.is_empty() {
                self.departed.entry(namespace).or_default().push(Pod { is_gated: false, ..pod });
            }
        }
        change.namespaces
    }

    fn apply_quota(&mut self, event: Event<ResourceQuota>, options: &Options) -> Touched {
        let was_listed = self.quotas.is_listed;
        let change = self.quotas.apply(event, |quota| Some(budgets(quota, options)).filter(|all| !all.is_empty()));
        if self.follows_deposed && !was_listed {
            self.unfenced.clone_from(&change.namespaces);
        }
        change.namespaces
    }

    fn fleet_changed(&mut self, touched: Touched) -> Touched {
        if touched.is_empty() {
            return touched;
        }
        self.fleet.take();
        self.quotas.namespaces().cloned().collect()
    }
}

/// HAMi's key is ours only where the chart says so.
pub fn budgets(quota: &ResourceQuota, options: &Options) -> Vec<Budget> {
    quota::budgets(quota).into_iter().filter(|budget| options.hami || budget.key != Key::Hami).collect()
}

#[derive(Clone, Copy)]
pub struct Watches<'a> {
    pub client: &'a kube::Client,
    pub cache: &'a Shared,
    pub options: &'a Options,
    pub metrics: &'a Metrics,
}

impl<'a> Watches<'a> {
    /// Keeps the cache current while it is polled, and gives the namespaces in which something changed.
    pub fn run(self) -> BoxStream<'a, String> {
        let Self { cache, options, .. } = self;
        let all = || watcher::Config::default().page_size(PAGE_SIZE);
        // Only pods without a node are watched. One that has a node counts through its claims.
        let pods = self.watch(all().fields("spec.nodeName=,status.phase=Pending"), Cache::apply_pod);
        let claims = self.watch(all(), |cache, event: Event<ResourceClaim>| {
            cache.claims.apply(event, |claim| Some(Claim::of(claim))).namespaces
        });
        // Claims are listed after pods, so that a pod which is bound in between is in one of the lists.
        let claims = stream::once(async move {
            let _ = cache.subscribe().wait_for(|cache| cache.pods.is_listed).await;
            claims
        });
        let quotas = self.watch(all(), move |cache, event| cache.apply_quota(event, options));
        let made_here = all().labels(&format!("{}={}", MANAGED_BY.0, MANAGED_BY.1));
        let templates = self.watch(made_here, |cache, event: Event<ResourceClaimTemplate>| {
            cache.templates.apply(event, |it| Some(it.metadata.creation_timestamp.as_ref()?.0)).namespaces
        });
        let slices =
            self.watch(all().fields(&format!("spec.driver={DRIVER}")), |cache, event: Event<ResourceSlice>| {
                let change = cache.slices.apply(event, |slice| Some(fleet::devices(slice)));
                cache.fleet_changed(change.namespaces)
            });
        let classes = self.watch(all(), move |cache, event: Event<DeviceClass>| {
            let change = cache.classes.apply(event, |class| Class::of(class, &options.device_classes));
            cache.fleet_changed(change.namespaces)
        });
        stream::select_all([pods, claims.flatten().boxed(), quotas, templates, slices, classes]).boxed()
    }

    fn watch<K>(
        self,
        config: watcher::Config,
        apply: impl Fn(&mut Cache, Event<K>) -> Touched + Send + 'a,
    ) -> BoxStream<'a, String>
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        // kube's own backoff grows to a minute, for which pods would wait.
        let pause_after_error = move |event: watcher::Result<Event<Tolerant<K>>>| async move {
            if let Err(error) = &event {
                self.metrics.fail(format_args!("cannot watch {}: {error}", K::plural(&())));
                tokio::time::sleep(RETRY_PAUSE).await;
            }
            Some(match event.ok()? {
                Event::Apply(object) => Event::Apply(object.0),
                Event::Delete(object) => Event::Delete(object.0),
                Event::Init => Event::Init,
                Event::InitApply(object) => Event::InitApply(object.0),
                Event::InitDone => Event::InitDone,
            })
        };
        let events = watcher::watcher(Api::all(self.client.clone()), config).filter_map(pause_after_error);
        let apply = move |event| {
            let mut touched = Touched::new();
            self.cache.send_modify(|cache| touched = apply(cache, event));
            stream::iter(touched)
        };
        events.flat_map(apply).boxed()
    }
}
