//! `vramshare inspect`: the node's state as its files and the driver have it. It changes nothing and needs no daemon.

use std::collections::BTreeMap;
use std::fs;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use vramshare_api::Mib;
use vramshare_enforce::account::Account;
use vramshare_enforce::ceilings::Terms;
use vramshare_enforce::holder::Holder;
use vramshare_enforce::nvml::Nvml;
use vramshare_enforce::share::Share;
use vramshare_enforce::usage::Meter;

use crate::cdi::Spec;
use crate::claims::book::claims_on_disk;
use crate::claims::record::{Access, Record};
use crate::config::Config;

#[derive(Default)]
struct Inspection {
    reserved: BTreeMap<String, Mib>,
    mismatches: u32,
}

pub fn run(config: &Config) -> Result<ExitCode> {
    let mut inspection = Inspection::default();
    for uid in claims_on_disk(config)? {
        let outcome = inspection.claim(config, &uid);
        inspection.flag(outcome);
    }
    let nvml = Nvml::new(&config.mounted(&config.driver_root));
    for account in Account::all(&config.run_dir) {
        let outcome = inspection.gpu(&account, &nvml);
        inspection.flag(outcome);
    }
    println!("{} mismatches", inspection.mismatches);
    Ok(ExitCode::from(u8::from(inspection.mismatches > 0)))
}

fn amount(amount: Option<Mib>) -> String {
    amount.map_or("none".into(), |amount| amount.to_string())
}

impl Inspection {
    fn flag(&mut self, outcome: Result<()>) {
        if let Err(error) = outcome {
            println!("  MISMATCH: {error:#}");
            self.mismatches += 1;
        }
    }

    fn claim(&mut self, config: &Config, uid: &str) -> Result<()> {
        let record = Record::read(&config.record_file(uid), uid)
            .map_err(|why| anyhow::anyhow!("the record of claim {uid} {why}"))?;
        let path = config.claim_cdi_file(uid);
        println!("Claim {} ({uid})\n  CDI file {}", record.full_name(), path.display());
        for grant in &record.grants {
            let given = match (grant.access, grant.budget) {
                (Access::Admin, _) => "admin access".into(),
                (_, None) => "the whole GPU".into(),
                (_, Some(it)) => {
                    format!("request {}, limit {}, consumers {}", it.request, amount(it.limit), it.consumers)
                }
            };
            println!("  {}: {}, {given}", grant.request_name, grant.gpu);
            if let Access::Shared { reserved } = grant.access {
                let sum = self.reserved.entry(grant.gpu.clone()).or_default();
                *sum = *sum + reserved;
            }
        }

        let spec: Spec = serde_json::from_slice(&fs::read(&path).context("the CDI file cannot be read")?)
            .context("the CDI file is broken")?;
        let arguments = spec.container_edits.hooks.iter().flat_map(|hook| &hook.args);
        let shares: Vec<Share> =
            arguments.filter_map(|argument| argument.strip_prefix("--share=")?.parse().ok()).collect();
        for (index, grant) in record.grants.iter().enumerate().filter(|(_, grant)| grant.budget.is_some()) {
            let is_enforced = Account::new(&config.run_dir, &grant.gpu).terms()?.enforced;
            let has_hook = shares.iter().any(|share| grant.share(index, share.mode).as_ref() == Some(share));
            ensure!(
                has_hook == is_enforced,
                "the CDI file's hook does not match the record for {}",
                grant.request_name
            );
        }
        Ok(())
    }

    fn gpu(&mut self, account: &Account, nvml: &Nvml) -> Result<()> {
        let (Terms { capacity, reserved, enforced, size, .. }, mut holders) = (account.terms()?, account.holders()?);
        println!(
            "{}: {reserved} of {capacity} reserved{}",
            account.gpu,
            if enforced { "" } else { ", enforcement off" }
        );
        holders.retire(|holder| !holder.cgroup.is_alive());
        let usage = Meter::default().read(nvml, &account.gpu, size, &holders.running).ok();
        for (position, holder) in holders.running.iter().enumerate() {
            let outcome =
                describe(holder, usage.as_ref().map(|usage| usage.by_holder[position]), nvml, &account.gpu, enforced);
            self.flag(outcome);
        }
        let recorded = self.reserved.get(&account.gpu).copied().unwrap_or_default();
        ensure!(recorded == reserved, "the claims' records reserve {recorded}");
        Ok(())
    }
}

fn describe(holder: &Holder, used: Option<Mib>, nvml: &Nvml, gpu: &str, enforced: bool) -> Result<()> {
    let (request, limit, ceiling) = (holder.request(), amount(holder.limit()), amount(holder.ceiling()));
    let use_text = used.map_or("unknown".into(), |used| used.to_string());
    println!("  {}: request {request}, limit {limit}, ceiling {ceiling}, used {use_text}", holder.container);
    println!("    cgroup {}", holder.cgroup.path.display());
    match holder.read_back(nvml, gpu)? {
        Some(found) => {
            println!("    read back: {found}");
            ensure!(Some(found) == holder.limits, "it should have {}", holder.limits.unwrap_or_default());
        }
        None => ensure!(!enforced, "it started without the interposer; restart it"),
    }
    ensure!(used.zip(holder.ceiling()).is_none_or(|(used, ceiling)| used <= ceiling), "it is above its ceiling");
    Ok(())
}
