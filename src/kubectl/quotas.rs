//! The budgets in ResourceQuotas.

use k8s_openapi::api::core::v1::ResourceQuota;
use vramshare_api::quota::{self, Budget, Key};

use crate::cluster::{Answer, CORE, Cluster};

/// Those of one namespace, or else of all.
pub async fn list(cluster: &Cluster, namespace: Option<&str>) -> Answer<Vec<Budget>> {
    let scope = namespace.map(|name| format!("/namespaces/{name}")).unwrap_or_default();
    let quotas: Vec<ResourceQuota> = cluster.list(&format!("{CORE}{scope}/resourcequotas"), "").await?;
    // HAMi's key is ours only where the controller counts it.
    Ok(quotas.iter().flat_map(quota::budgets).filter(|it| it.key != Key::Hami || it.used.is_some()).collect())
}

pub fn describe(Budget { namespace, quota, key, hard, used }: &Budget) -> String {
    let used = used.map_or("an uncounted part".into(), |used| used.to_string());
    format!("Quota {namespace}/{quota}: {used} of {hard} used ({}).", key.name())
}
