//! `vramshare inspect`: the node's state as its files and the driver have it. It changes nothing and needs no daemon.

use std::collections::BTreeMap;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use vramshare_api::Mib;
use vramshare_api::bounds::or_none;
use vramshare_core::gpu_config::GpuConfig;
use vramshare_core::prepared::{Access, PreparedClaim};
use vramshare_enforce::container::LimitedContainer;
use vramshare_enforce::gpu_state::GpuStateDir;
use vramshare_enforce::meter::Meter;
use vramshare_enforce::nvml::Nvml;
use vramshare_enforce::share::Share;

use crate::cdi::Spec;
use crate::claims::store::{claims_on_disk, read_record};
use crate::config::Paths;

#[derive(Default)]
struct Inspection {
    reserved: BTreeMap<String, Mib>,
    mismatches: u32,
}

pub fn run(paths: &Paths) -> Result<ExitCode> {
    let mut inspection = Inspection::default();
    for uid in claims_on_disk(paths)? {
        let outcome = inspection.claim(paths, &uid);
        inspection.flag(outcome);
    }
    let nvml = Nvml::new(&paths.mounted_driver_root());
    for directory in GpuStateDir::all(&paths.run_dir) {
        let outcome = inspection.gpu(&directory, &nvml);
        inspection.flag(outcome);
    }
    println!("{} mismatches", inspection.mismatches);
    Ok(ExitCode::from(u8::from(inspection.mismatches > 0)))
}

impl Inspection {
    fn flag(&mut self, outcome: Result<()>) {
        if let Err(error) = outcome {
            println!("  MISMATCH: {error:#}");
            self.mismatches += 1;
        }
    }

    fn claim(&mut self, paths: &Paths, uid: &str) -> Result<()> {
        let claim = read_record(paths, uid).map_err(|why| anyhow!("the record of claim {uid} {why}"))?;
        println!("Claim {} ({uid})\n  CDI file {}", claim.full_name(), paths.claim_cdi_file(uid).display());
        for device in &claim.devices {
            let given = match (device.access, device.resources) {
                (Access::Admin, _) => "admin access".into(),
                (_, None) => "the whole GPU".into(),
                (_, Some(resources)) => format!("{}, consumers {}", resources.memory, resources.consumers),
            };
            println!("  {}: {}, {given}", device.request_name, device.gpu);
            if let Access::Shared { reserved } = device.access {
                let sum = self.reserved.entry(device.gpu.clone()).or_default();
                *sum = *sum + reserved;
            }
        }
        check_hook(paths, &claim)
    }

    fn gpu(&mut self, directory: &GpuStateDir, nvml: &Nvml) -> Result<()> {
        let gpu = &directory.gpu;
        let GpuConfig { capacity, reserved, enforced, size, .. } = directory.config()?;
        let mut containers = directory.containers()?;
        println!("{gpu}: {reserved} of {capacity} reserved{}", if enforced { "" } else { ", enforcement off" });
        containers.retire(|container| !container.cgroup.is_alive());
        let usage = Meter::default().read(nvml, gpu, size, &containers.running).unwrap_or_default();
        for container in &containers.running {
            self.flag(describe(container, usage.reading.used_by(container.id()), nvml, gpu, enforced));
        }
        let recorded = self.reserved.get(gpu).copied().unwrap_or_default();
        ensure!(recorded == reserved, "the claims' records reserve {recorded}");
        Ok(())
    }
}

fn check_hook(paths: &Paths, claim: &PreparedClaim) -> Result<()> {
    let spec = Spec::read(&paths.claim_cdi_file(&claim.uid)).context("the CDI file cannot be read")?;
    let arguments = spec.container_edits.hooks.iter().flat_map(|hook| &hook.args);
    let shares: Vec<Share> = arguments.filter_map(|argument| argument.strip_prefix("--share=")?.parse().ok()).collect();
    for (index, gpu, resources) in claim.shares() {
        let is_enforced = GpuStateDir::new(&paths.run_dir, gpu).config()?.enforced;
        let has_hook = shares.iter().any(|it| it.index == index && it.gpu == gpu && it.resources == resources);
        let request = &claim.devices[index].request_name;
        ensure!(has_hook == is_enforced, "the CDI file's hook does not match the record for {request}");
    }
    Ok(())
}

fn describe(container: &LimitedContainer, used: Option<Mib>, nvml: &Nvml, gpu: &str, enforced: bool) -> Result<()> {
    let ceiling = container.ceiling();
    let use_text = used.map_or("unknown".into(), |used| used.to_string());
    println!("  {}: {}, ceiling {}, used {use_text}", container.name, container.bounds(), or_none(ceiling));
    println!("    cgroup {}", container.cgroup.path.display());
    ensure!(!container.is_trespassing() || used == Some(Mib(0)), "none of its claims has this GPU");
    match container.read_back(nvml, gpu)? {
        Some(found) => {
            println!("    read back: {found}");
            ensure!(Some(found) == container.limits, "it should have {}", container.limits.unwrap_or_default());
        }
        None => ensure!(!enforced || container.is_trespassing(), "it started without the interposer; restart it"),
    }
    ensure!(used.zip(ceiling).is_none_or(|(used, ceiling)| used <= ceiling), "it is above its ceiling");
    Ok(())
}
