//! The content of the CDI specs: one for each claim, and one with what all claims share.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use vramshare_api::bounds::or_none;
use vramshare_api::policy::{EnforcementSetting, GpuSharingPolicySpec as Policy};
use vramshare_api::report::Applied;
use vramshare_api::{Bounds, DRIVER, Mib, Mode};
use vramshare_core::fit::Refusal;
use vramshare_core::gpu::Gpu;
use vramshare_core::mechanism::Mechanism;
use vramshare_core::offer::{self, Offer, mechanism_for_prepared};
use vramshare_core::prepared::{Access, PreparedClaim, PreparedDevice, Resources};
use vramshare_enforce::mechanism::{self, operations::Source};
use vramshare_enforce::share::{self, LIMIT_VARIABLE, REQUEST_VARIABLE, Share};

use crate::cdi::{Device, Edits, Hook, Mount, Spec};
use crate::config::Paths;
use crate::inputs::snapshot::Snapshot;
use crate::inputs::toolkit::MEMORY_HOOK;

/// A little above the hook's own timeout, whose message is the clearer one.
const HOOK_TIMEOUT_SECONDS: u32 = 25;
const ENFORCEMENT_ANNOTATION: &str = "vramshare.io/enforcement";

/// The claim's own ID comes first: the kubelet names a device in a pod's status by its first ID, and cannot write that
/// status if two are the same.
pub fn device_ids(uid: &str, index: usize) -> Vec<String> {
    vec![format!("{DRIVER}/claim={uid}-{index}"), format!("{DRIVER}/driver=common")]
}

/// The hundred or so driver mounts stand here, once, since runtimes read every spec again on each change.
pub fn driver_spec(common: &Edits) -> Spec {
    let device = Device { name: "common".into(), annotations: BTreeMap::new(), container_edits: common.clone() };
    Spec::new(format!("{DRIVER}/driver"), BTreeMap::new(), vec![device], Edits::default())
}

/// What people are shown of a device, in its CDI file and in its claim's status.
pub fn applied(device: &PreparedDevice, gpu: &Gpu, policy: &Policy) -> Applied {
    let Some(resources) = device.resources else {
        let request = if let Access::Shared { reserved } = device.access { Some(reserved) } else { None };
        return Applied { request, limit: None, mode: Mode::None };
    };
    let Bounds { request, limit } = effective(resources, gpu, policy).memory;
    Applied { request: Some(request), limit, mode: mode_of(mechanism_for_prepared(Some(gpu), policy)) }
}

/// Under the policy's cap, and with no limit above the GPU's size.
fn effective(resources: Resources, gpu: &Gpu, policy: &Policy) -> Resources {
    let size = offer::size(gpu, policy).unwrap_or(Mib::MAX);
    Resources { memory: resources.memory.capped(policy.max_limit_ratio).within(size), ..resources }
}

fn mode_of(mechanism: Option<Mechanism>) -> Mode {
    mechanism.map_or(Mode::Off, Mechanism::mode)
}

/// A claim's devices with their indexes, the smallest limit last, since a container keeps the variables of its last one.
pub fn in_reply_order(claim: &PreparedClaim) -> Vec<(usize, &PreparedDevice)> {
    let limit = |device: &PreparedDevice| device.resources.and_then(|resources| resources.per_consumer().limit);
    let mut devices: Vec<_> = claim.devices.iter().enumerate().collect();
    devices.sort_by_key(|(_, device)| Reverse(limit(device).unwrap_or(Mib::MAX)));
    devices
}

/// Makes claims' specs.
pub struct ClaimSpecs<'a> {
    pub paths: &'a Paths,
    pub hook: &'a Path,
    pub snapshot: &'a Snapshot,
}

/// What a claim's hook has to do.
#[derive(Default)]
struct HookWork<'a> {
    shares: Vec<Share>,
    gpus_to_clear: BTreeSet<&'a str>,
    node_gpus: BTreeSet<u32>,
}

impl ClaimSpecs<'_> {
    pub fn of(&self, claim: &PreparedClaim) -> Result<Spec, Refusal> {
        let policy = &self.snapshot.policy;
        let mut devices = Vec::new();
        let mut work = HookWork { node_gpus: self.gpus_within_reach(claim), ..HookWork::default() };
        let mut least_request = Mib::MAX;
        for (index, device) in in_reply_order(claim) {
            let (gpu, edits) = self.snapshot.inventory.require(&device.gpu)?;
            let mut edits = edits.clone();
            edits.mounts.push(Mount::bind(&self.paths.marker_dir(), share::marker(&claim.uid, index)));

            let mut mechanism = None;
            if let Some(resources) = device.resources {
                let each = effective(resources, gpu, policy).per_consumer();
                least_request = least_request.min(each.request);
                edits.env.push(format!("{REQUEST_VARIABLE}={}", least_request.0));
                edits.env.extend(each.limit.map(|limit| format!("{LIMIT_VARIABLE}={}", limit.0)));
                mechanism = mechanism_for_prepared(Some(gpu), policy);
                if let Some(mechanism) = mechanism {
                    edits.mounts.extend(self.mounts(mechanism, &gpu.uuid));
                    work.shares.push(Share { index, gpu: gpu.uuid.clone(), resources, mechanism });
                }
            }
            // Under the kill switch no hook runs, and the daemon clears inherited limits itself.
            if policy.enforcement != EnforcementSetting::Off && mechanism::can_inherit_limits(gpu, mechanism) {
                work.gpus_to_clear.insert(&gpu.uuid);
            }
            let annotations = annotations(device, &applied(device, gpu, policy));
            devices.push(Device { name: format!("{}-{index}", claim.uid), annotations, container_edits: edits });
        }
        let annotations = [("vramshare.io/claim".into(), claim.full_name())].into();
        // It hides whatever the image has there, which could be closed to the container's user.
        let mounts = vec![Mount::tmpfs(share::CONTAINER_DIRECTORY, &["ro", "size=64k"])];
        let edits = Edits { hooks: self.hook(claim, &work).into_iter().collect(), mounts, ..Edits::default() };
        Ok(Spec::new(format!("{DRIVER}/claim"), annotations, devices, edits))
    }

    /// Makes an existing spec follow the kill switch, both ways. Gives `None` if it does already.
    ///
    /// This is for a claim whose GPU is unknown, so that its spec cannot be made anew.
    pub fn apply_kill_switch(&self, claim: &PreparedClaim, mut spec: Spec) -> Option<Spec> {
        let mechanism = mechanism_for_prepared(None, &self.snapshot.policy);
        let has_hook = !spec.container_edits.hooks.is_empty();
        let mut work = HookWork::default();
        if let Some(mechanism) = mechanism {
            let share = |(index, gpu, resources): (_, &str, _)| Share { index, gpu: gpu.into(), resources, mechanism };
            work.shares = claim.shares().map(share).collect();
            if has_hook || work.shares.is_empty() {
                return None;
            }
        } else if !has_hook {
            return None;
        }
        spec.container_edits.hooks = self.hook(claim, &work).into_iter().collect();
        for device in &mut spec.devices {
            device.container_edits.mounts.retain(|mount| !mount.host_path.starts_with(self.paths.plugin_dir()));
            device.annotations.insert(ENFORCEMENT_ANNOTATION.into(), mode_of(mechanism).to_string());
        }
        Some(spec)
    }

    fn mounts(&self, mechanism: Mechanism, gpu: &str) -> impl Iterator<Item = Mount> {
        mechanism::mounts(mechanism, &self.paths.plugin_dir(), gpu).into_iter().map(|mount| match mount.source {
            Source::Library(path) => Mount::bind(&path, mount.container_path),
            Source::Scratch => Mount::tmpfs(mount.container_path, &["rw", "size=1m", "nr_inodes=32"]),
        })
    }

    /// The minor numbers of all the GPUs that we manage, or none where the claim's containers can reach no other.
    fn gpus_within_reach(&self, claim: &PreparedClaim) -> BTreeSet<u32> {
        let Snapshot { inventory, policy, .. } = self.snapshot;
        let managed =
            inventory.found.gpus.iter().filter(|gpu| !Offer::new(gpu, policy, Default::default()).is_excluded);
        let minors: BTreeSet<u32> = managed.filter_map(|gpu| gpu.minor).collect();
        let is_admin = claim.devices.iter().any(|device| device.access == Access::Admin);
        if minors.len() < 2 || is_admin || policy.enforcement == EnforcementSetting::Off {
            BTreeSet::new()
        } else {
            minors
        }
    }

    /// It stands at the spec's level, so that it runs once for a container however many of the claim's GPUs that has.
    fn hook(&self, claim: &PreparedClaim, work: &HookWork) -> Option<Hook> {
        if work.shares.is_empty() && work.gpus_to_clear.is_empty() && work.node_gpus.is_empty() {
            return None;
        }
        let mut args = vec![
            "vramshare-hook".into(),
            MEMORY_HOOK.into(),
            format!("--claim={}", claim.full_name()),
            format!("--claim-uid={}", claim.uid),
            format!("--driver-root={}", self.paths.driver_root.display()),
            format!("--run-dir={}", self.paths.run_dir.display()),
            format!("--plugin-dir={}", self.paths.plugin_dir().display()),
        ];
        args.extend(work.shares.iter().map(|share| format!("--share={share}")));
        args.extend(work.gpus_to_clear.iter().map(|gpu| format!("--clear-gpu={gpu}")));
        if !work.node_gpus.is_empty() {
            let minors: Vec<String> = work.node_gpus.iter().map(u32::to_string).collect();
            args.push(format!("--node-gpus={}", minors.join(",")));
        }
        if claim.devices.iter().any(|device| device.request_name != claim.devices[0].request_name) {
            args.push("--only-mounted".into());
        }
        let timeout = Some(HOOK_TIMEOUT_SECONDS);
        Some(Hook { hook_name: "createRuntime".into(), path: self.hook.into(), args, timeout, ..Hook::default() })
    }
}

fn annotations(device: &PreparedDevice, applied: &Applied) -> BTreeMap<String, String> {
    let no_request = if device.access == Access::Admin { "none (admin access)" } else { "the whole GPU" };
    BTreeMap::from([
        ("vramshare.io/gpu".into(), device.gpu.clone()),
        ("vramshare.io/request-name".into(), device.request_name.clone()),
        ("vramshare.io/request".into(), applied.request.map_or(no_request.into(), |request| request.to_string())),
        ("vramshare.io/limit".into(), or_none(applied.limit)),
        (ENFORCEMENT_ANNOTATION.into(), applied.mode.to_string()),
    ])
}
