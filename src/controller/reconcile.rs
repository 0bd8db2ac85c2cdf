//! One pass over one namespace: it decides from the cache, and carries the decisions out.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use anyhow::{Context, Result};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Pod, ResourceQuota};
use k8s_openapi::api::resource::v1::{ResourceClaim, ResourceClaimTemplate};
use k8s_openapi::jiff::Timestamp;
use kube::api::ListParams;
use vramshare_api::quota::Budget;
use vramshare_api::shorthand::TEMPLATE_REFUSED;

use crate::cache::{self, Cache, PAGE_SIZE, Shared};
use crate::decide::charge::Charge;
use crate::decide::claim::Claim;
use crate::decide::pod::{self, WOKEN};
use crate::decide::templates;
use crate::edits::{self, Admission, annotation, edit};
use crate::lease::REQUEST_TIMEOUT;
use crate::notices::{Notice, Notices};
use crate::options::Options;
use crate::table::Table;
use crate::tolerant::Tolerant;
use crate::writes::{Edit, Namespaced, Outcome, Writes};

const AT_ONCE: usize = 16;
const AFTER_REFUSAL: Duration = Duration::from_secs(5);

pub struct Pass<'a> {
    pub cache: &'a Shared,
    pub notices: &'a Notices,
    pub options: &'a Options,
    pub writes: Writes<'a>,
}

impl Pass<'_> {
    /// Gives the time after which to look again even if nothing changes.
    pub async fn run(&self) -> Result<Option<Duration>> {
        let _ = self.cache.subscribe().wait_for(Cache::is_listed).await;
        let (mut notices, look_again) = self.supply_templates().await;
        self.fence().await;
        self.forget_departed().await?;
        let admission = Admission::decide(&self.cache.borrow(), self.writes.namespace);
        let adds = !admission.grants.is_empty() || !admission.releases.is_empty();
        // Admission may know of a quota that the watch has yet to bring. Its arrival starts another pass.
        if adds && !self.are_current(&admission.budgets).await? {
            return Ok(Some(AFTER_REFUSAL));
        }
        notices.extend(admission.notices);
        self.notices.set(self.writes.namespace, notices);

        let grants = self.edit_all::<ResourceClaim>(admission.grants).await;
        let lacking: HashSet<&String> =
            grants.iter().filter(|it| it.1 != Some(Outcome::Done)).map(|it| &it.0.name).collect();
        let ready = admission.releases.into_iter().filter(|(_, claims)| !claims.iter().any(|it| lacking.contains(it)));
        let releases = self.edit_all::<Pod>(ready.map(|(edit, _)| edit).collect()).await;
        let statuses = self.edit_all::<ResourceQuota>(admission.statuses).await;

        self.until_seen(&grants, |cache| &cache.claims).await;
        self.until_seen(&releases, |cache| &cache.pods).await;
        self.until_seen(&statuses, |cache| &cache.quotas).await;
        let is_refused = grants.iter().chain(&releases).chain(&statuses).any(|(_, outcome)| outcome.is_none());
        Ok(look_again.or(is_refused.then_some(AFTER_REFUSAL)))
    }

    async fn supply_templates(&self) -> (Vec<Notice>, Option<Duration>) {
        let namespace = self.writes.namespace;
        let (plan, wakes) = {
            let cache = self.cache.borrow();
            let existing = cache.templates.within(namespace).collect();
            let plan = templates::plan(&cache.team(namespace), &existing, Timestamp::now());
            let wake =
                |(pod, made): &(String, String)| edit(&cache.pods, namespace, pod, annotation(WOKEN, Some(made)));
            let wakes = plan.wake.iter().filter_map(wake).collect();
            (plan, wakes)
        };
        let (api, mut notices) = (self.writes.api::<ResourceClaimTemplate>(), Vec::new());
        let mut is_refused = false;
        for (name, (template, pod)) in plan.create {
            let (options, template) =
                (Default::default(), Tolerant(serde_json::from_value(template).expect("it is a template")));
            let outcome =
                self.writes.send(&format!("create template {name}"), || api.create(&options, &template)).await;
            let Err(error) = outcome else { continue };
            is_refused = true;
            let uid = self.cache.borrow().pods.get(namespace, &pod).map(|row| row.summary.uid.clone());
            let message = format!("The controller {error}");
            notices.extend(uid.map(|uid| Notice { pod, uid, reason: TEMPLATE_REFUSED, message, gist: name }));
        }
        for name in plan.delete {
            let options = Default::default();
            is_refused |=
                self.writes.send(&format!("delete template {name}"), || api.delete(&name, &options)).await.is_err();
        }
        let wakes = self.edit_all::<Pod>(wakes).await;
        self.until_seen(&wakes, |cache| &cache.pods).await;
        let settling = plan.look_again.then_some(templates::SETTLING.unsigned_abs());
        (notices, settling.or(is_refused.then_some(AFTER_REFUSAL)))
    }

    /// A leader that was frozen or cut off may wake with requests half sent.
    async fn fence(&self) {
        let namespace = self.writes.namespace;
        if !self.cache.borrow().unfenced.contains(namespace) {
            return;
        }
        let (claims, pods) = edits::fence(&self.cache.borrow(), namespace);
        let (claims, pods) = (self.edit_all::<ResourceClaim>(claims).await, self.edit_all::<Pod>(pods).await);
        self.until_seen(&claims, |cache| &cache.claims).await;
        self.until_seen(&pods, |cache| &cache.pods).await;
        self.cache.send_if_modified(|cache| cache.unfenced.remove(namespace));
    }

    /// A departed pod counts until its claim is in the cache, or until the API server says that it has none.
    async fn forget_departed(&self) -> Result<()> {
        let namespace = self.writes.namespace;
        let [mut settled, unsure] = {
            let cache = self.cache.borrow();
            let has_no_quota = cache.budgets(namespace).next().is_none();
            let is_seen = |uid: &String| cache.claims.within(namespace).any(|(_, claim)| claim.is_allocated_for(uid));
            let departed = cache.departed.get(namespace).into_iter().flatten();
            let is_settled =
                |pod: &&pod::Pod| has_no_quota || cache.fleet().most_extended(pod) == Charge::NONE || is_seen(&pod.uid);
            let (settled, unsure): (Vec<_>, _) = departed.partition(is_settled);
            [settled, unsure].map(|pods| BTreeSet::from_iter(pods.iter().map(|pod| pod.uid.clone())))
        };
        if !unsure.is_empty() {
            let claims = self.list(Claim::of).await?;
            settled.extend(unsure.into_iter().filter(|uid| !claims.iter().any(|claim| claim.is_allocated_for(uid))));
        }
        self.cache.send_if_modified(|cache| {
            cache.departed.entry(namespace.into()).or_default().retain(|pod| !settled.contains(&pod.uid));
            cache.departed.retain(|_, pods| !pods.is_empty());
            false
        });
        Ok(())
    }

    async fn are_current(&self, cached: &[Budget]) -> Result<bool> {
        let current = self.list(|quota| cache::budgets(quota, self.options)).await?.concat();
        let terms = |budget: &Budget| (budget.quota.clone(), budget.key.name(), budget.hard);
        Ok(BTreeSet::from_iter(current.iter().map(terms)) == BTreeSet::from_iter(cached.iter().map(terms)))
    }

    /// Summaries of what the namespace holds at this moment.
    async fn list<K: Namespaced, T>(&self, summarize: impl Fn(&K) -> T) -> Result<Vec<T>> {
        let (api, mut options, mut all) = (self.writes.api::<K>(), ListParams::default().limit(PAGE_SIZE), Vec::new());
        loop {
            let page = async { anyhow::Ok(tokio::time::timeout(REQUEST_TIMEOUT, api.list(&options)).await??) };
            let page = page.await.with_context(|| format!("cannot list {}", api.resource_url()))?;
            all.extend(page.items.iter().map(|object| summarize(&object.0)));
            options.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if options.continue_token.is_none() {
                return Ok(all);
            }
        }
    }

    /// An edit that was refused has no outcome.
    async fn edit_all<K: Namespaced>(&self, edits: Vec<Edit>) -> Vec<(Edit, Option<Outcome>)> {
        let send = |edit| async move {
            let outcome = self.writes.edit::<K>(&edit).await.ok();
            (edit, outcome)
        };
        stream::iter(edits).map(send).buffer_unordered(AT_ONCE).collect().await
    }

    /// Waits until the cache has what became of these objects, so that the next pass counts it.
    async fn until_seen<T>(&self, edits: &[(Edit, Option<Outcome>)], table: impl Fn(&Cache) -> &Table<T>) {
        let mut changes = self.cache.subscribe();
        for (Edit { name, version, .. }, _) in edits.iter().filter(|(_, outcome)| outcome.is_some()) {
            let is_seen =
                |cache: &Cache| table(cache).get(self.writes.namespace, name).is_none_or(|it| it.version != *version);
            let _ = changes.wait_for(is_seen).await;
        }
    }
}
