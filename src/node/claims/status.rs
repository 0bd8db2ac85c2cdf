//! Puts what was applied into each claim's `status.devices`, some time after prepare has answered.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::Api;
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};
use tokio::time::sleep;
use vramshare_api::{DRIVER, device_name};

use super::outputs::World;
use super::record::Record;
use super::spec;
use crate::client::{API_TIMEOUT, write_api};
use crate::daemon::Node;

/// Keeps these writes away from the start of the pod, and spares them for claims that end at once.
const DELAY: Duration = Duration::from_secs(1);

pub async fn run(node: Arc<Node>) {
    let (mut inventory, mut settings, mut holds) = (node.inventory.clone(), node.settings.clone(), node.holds.clone());
    let mut reported: HashMap<String, Value> = HashMap::new();
    loop {
        let records: Vec<Arc<Record>> = {
            let book = node.book.lock().await;
            reported.retain(|uid, _| book.record(uid).is_some());
            book.records().cloned().collect()
        };
        sleep(DELAY).await;
        let (world, mut must_retry) = (World::now(&node), false);
        for record in records {
            tokio::task::consume_budget().await;
            let Ok(devices) = devices(&record, &world) else { continue };
            if reported.get(&record.uid) == Some(&devices) || node.book.lock().await.record(&record.uid).is_none() {
                continue;
            }
            must_retry = !send(&node, &record, &devices).await;
            if must_retry {
                break;
            }
            reported.insert(record.uid.clone(), devices);
        }
        tokio::select! {
            _ = inventory.changed() => {}
            _ = settings.changed() => {}
            _ = holds.changed() => {}
            () = sleep(API_TIMEOUT), if must_retry => {}
        }
    }
}

fn devices(record: &Record, world: &World) -> Result<Value> {
    // The API allows one entry for a device and share, and admin access can repeat a device.
    let mut entries = BTreeMap::new();
    for grant in &record.grants {
        let (pool, data) = (&world.node.options.node_name, spec::applied(grant, world)?);
        let mut entry = json!({"driver": DRIVER, "pool": pool, "device": device_name(&grant.gpu), "data": data});
        if let Some(share) = &grant.share_id {
            entry["shareID"] = json!(share);
        }
        entries.insert((&grant.gpu, &grant.share_id), entry);
    }
    Ok(entries.into_values().collect())
}

/// Says whether the API server gave a final answer.
async fn send(node: &Node, record: &Record, devices: &Value) -> bool {
    let patch = Patch::Apply(json!({
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaim",
        "metadata": {"uid": record.uid},
        "status": {"devices": devices},
    }));
    let api = Api::<ResourceClaim>::namespaced(node.client.clone(), &record.namespace);
    let answer = write_api(api.patch_status(&record.name, &PatchParams::apply(DRIVER).force(), &patch)).await;
    if let Some(Err(refusal)) = &answer
        && !refusal.is_not_found()
    {
        tracing::warn!(claim = record.full_name(), "cannot write the claim's status: {}", refusal.message);
    }
    answer.is_some()
}
