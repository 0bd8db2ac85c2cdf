//! The CDI specs: one for each claim, and one with what all claims share.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use vramshare_api::policy::Enforcement;
use vramshare_api::report::Applied;
use vramshare_api::{DRIVER, Mib, Mode};
use vramshare_enforce::ceilings::capped;
use vramshare_enforce::share::{self, LIMIT_VARIABLE, REQUEST_VARIABLE, Share};
use vramshare_interposer::layout;

use super::outputs::World;
use super::plan::absent;
use super::record::{Access, Grant, Record};
use crate::cdi::{Device, Edits, Hook, Mount, Spec};
use crate::gpus::toolkit::MEMORY_HOOK;
use crate::offer::mode_for_prepared;

/// A little above the hook's own timeout, whose message is the clearer one.
const HOOK_TIMEOUT_SECONDS: u32 = 25;

/// The kubelet names a device in a pod's status by its first ID, and cannot write that status if two are the same.
pub fn device_ids(uid: &str, index: usize) -> Vec<String> {
    vec![format!("{DRIVER}/claim={uid}-{index}"), format!("{DRIVER}/driver=common")]
}

/// Runtimes read every spec again on each change, so the hundred or so driver mounts stand here, once.
pub fn driver_spec(common: &Edits) -> Spec {
    let device = Device { name: "common".into(), annotations: BTreeMap::new(), container_edits: common.clone() };
    Spec::new(format!("{DRIVER}/driver"), BTreeMap::new(), vec![device], Edits::default())
}

/// A grant's amounts as people should see them: under the policy's cap, and with no limit above the GPU's size.
pub fn applied(grant: &Grant, world: &World) -> Result<Applied> {
    let gpu = world.inventory.gpu(&grant.gpu).ok_or_else(|| absent(&world.inventory, &grant.gpu))?;
    let size = gpu.usable.or(world.policy.memory_override).unwrap_or(Mib::MAX);
    let Some(budget) = grant.budget else {
        let request = if let Access::Shared { reserved } = grant.access { Some(reserved) } else { None };
        return Ok(Applied { request, limit: None, mode: Mode::None });
    };
    let limit = capped(budget.request, budget.limit, world.policy.max_limit_ratio).filter(|limit| *limit <= size);
    Ok(Applied { request: Some(budget.request.min(size)), limit, mode: mode_for_prepared(gpu, &world.policy) })
}

/// A claim's grants in the order in which to return them. A container keeps the variables of its last device, and they
/// should show the smallest limit.
pub fn in_reply_order(record: &Record) -> Vec<(usize, &Grant)> {
    let mut grants: Vec<_> = record.grants.iter().enumerate().collect();
    grants.sort_by_key(|(_, grant)| {
        std::cmp::Reverse(
            grant.budget.map_or(Mib::MAX, |it| it.limit.map_or(Mib::MAX, |limit| share::part(limit, it.consumers))),
        )
    });
    grants
}

pub fn claim_spec(record: &Record, world: &World) -> Result<Spec> {
    let (mut devices, mut shares, mut least_request) = (Vec::new(), Vec::new(), Mib::MAX);
    for (index, grant) in in_reply_order(record) {
        let applied = applied(grant, world)?;
        let edits = world.inventory.edits.by_gpu.get(&grant.gpu);
        let mut edits = edits.ok_or_else(|| absent(&world.inventory, &grant.gpu))?.clone();
        edits.mounts.push(Mount::bind(&world.node.config.mark_dir(), &share::mark(&record.uid, index), "ro"));
        if let Some(share) = grant.share(index, applied.mode) {
            let part = |amount| share::part(amount, share.consumers);
            least_request = least_request.min(part(applied.request.unwrap_or(share.request)));
            edits.env.push(format!("{REQUEST_VARIABLE}={}", least_request.0));
            edits.env.extend(applied.limit.map(|limit| format!("{LIMIT_VARIABLE}={}", part(limit).0)));
            if share.mode == Mode::Interposer {
                edits.mounts.extend(interposer_mounts(&record.uid, &grant.gpu, world));
            }
            shares.extend(share.mode.enforces().then_some(share));
        }
        let name = format!("{}-{index}", record.uid);
        devices.push(Device { name, annotations: describe(grant, &applied), container_edits: edits });
    }
    let to_clear = gpus_to_clear(record, &shares, world);
    let needs_hook = !shares.is_empty() || !to_clear.is_empty();
    let hooks = needs_hook.then(|| hook(record, &shares, &to_clear, world)).into_iter().collect();
    let annotations = [("vramshare.io/claim".into(), record.full_name())].into();
    Ok(Spec::new(format!("{DRIVER}/claim"), annotations, devices, Edits { hooks, ..Edits::default() }))
}

/// The GPUs on which a container could inherit the cgroup limit of an ended one. Under the kill switch no hook runs, and
/// the watchdog clears them.
fn gpus_to_clear<'a>(record: &'a Record, shares: &[Share], world: &World) -> BTreeSet<&'a str> {
    let needs_clearing = |(index, grant): &(usize, &Grant)| {
        world.policy.enforcement != Enforcement::Off
            && world.inventory.gpu(&grant.gpu).is_some_and(|gpu| gpu.cgroup_refusal.is_none())
            && !shares.iter().any(|share| share.index == *index && share.mode == Mode::Cgroup)
    };
    record.grants.iter().enumerate().filter(needs_clearing).map(|(_, grant)| grant.gpu.as_str()).collect()
}

/// The file of a claim whose GPU is unknown cannot be made anew, but it must follow the kill switch both ways. It gets
/// the cgroup hook back, which sets the limit or refuses to start the container.
pub fn switched(record: &Record, world: &World) -> Option<Spec> {
    let config = &world.node.config;
    let mut spec: Spec = serde_json::from_slice(&std::fs::read(config.claim_cdi_file(&record.uid)).ok()?).ok()?;
    let mode = if world.policy.enforcement == Enforcement::Off { Mode::Off } else { Mode::Cgroup };
    let shares: Vec<Share> = record.grants.iter().zip(0..).filter_map(|(it, index)| it.share(index, mode)).collect();
    let has_hook = !spec.container_edits.hooks.is_empty();
    if has_hook == mode.enforces() || (shares.is_empty() && !has_hook) {
        return None;
    }
    spec.container_edits.hooks =
        mode.enforces().then(|| hook(record, &shares, &BTreeSet::new(), world)).into_iter().collect();
    for device in &mut spec.devices {
        device.container_edits.mounts.retain(|mount| !mount.host_path.starts_with(config.plugin_dir()));
        device.annotations.insert("vramshare.io/enforcement".into(), mode.to_string());
    }
    Some(spec)
}

fn describe(grant: &Grant, applied: &Applied) -> BTreeMap<String, String> {
    let no_request = if grant.access == Access::Admin { "none (admin access)" } else { "the whole GPU" };
    let facts = [
        ("gpu", grant.gpu.clone()),
        ("request-name", grant.request_name.clone()),
        ("request", applied.request.map_or(no_request.into(), |request| request.to_string())),
        ("limit", applied.limit.map_or("none".into(), |limit| limit.to_string())),
        ("enforcement", applied.mode.to_string()),
    ];
    facts.into_iter().map(|(name, value)| (format!("vramshare.io/{name}"), value)).collect()
}

fn interposer_mounts(uid: &str, gpu: &str, world: &World) -> [Mount; 4] {
    let (installed, directory) = (&world.node.installed, share::claim_directory(&world.node.config.plugin_dir(), uid));
    let own = |kind: &str, access| {
        Mount::bind(&directory.join(gpu).join(kind), &format!("{}/{gpu}/{kind}", layout::ROOT), access)
    };
    [
        Mount::bind(&installed.library, layout::LIBRARY_PATH, "ro"),
        Mount::bind(&installed.preload, "/etc/ld.so.preload", "ro"),
        own(layout::LIMITS, "ro"),
        own(layout::LEDGERS, "rw"),
    ]
}

/// At the spec's level, so that it runs once for a container however many of the claim's GPUs that has.
fn hook(record: &Record, shares: &[Share], to_clear: &BTreeSet<&str>, world: &World) -> Hook {
    let config = &world.node.config;
    let mut args = vec![
        "vramshare-hook".into(),
        MEMORY_HOOK.into(),
        format!("--claim={}", record.full_name()),
        format!("--claim-uid={}", record.uid),
        format!("--driver-root={}", config.driver_root.display()),
        format!("--run-dir={}", config.run_dir.display()),
        format!("--plugin-dir={}", config.plugin_dir().display()),
    ];
    args.extend(shares.iter().map(|share| format!("--share={share}")));
    args.extend(to_clear.iter().map(|gpu| format!("--clear-gpu={gpu}")));
    if record.grants.iter().any(|grant| grant.request_name != record.grants[0].request_name) {
        args.push("--only-mounted".into());
    }
    let path = world.node.installed.hook.clone();
    Hook { hook_name: "createRuntime".into(), path, args, timeout: Some(HOOK_TIMEOUT_SECONDS), ..Hook::default() }
}
