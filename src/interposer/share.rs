//! A container's share of one GPU, as the files under [`ROOT`] describe it.

use core::sync::atomic::{AtomicU64, Ordering};

use crate::layout::{LEDGERS, LIMITS, NO_CEILING, PROCESS_OVERHEAD, ROOT, decode_limit};
use crate::ledger::{Fault, Ledger};
use crate::rm::{Report, Uuid};
use crate::sys::{Access, ENOENT, File, Mapping, Stat};
use crate::text::{Text, explain_refusal};

const BROKEN: &str = "is missing or broken";

pub struct Share {
    pub uuid: Uuid,
    /// `None` until the files have been opened. Each request tries again, since a shortage of descriptors passes.
    quota: Option<Quota>,
    /// Another claim holds the GPU whole.
    is_unlimited: bool,
}

struct Quota {
    limit: Limit,
    ledger: Ledger,
    unpaid_overhead: u64,
}

/// The node changes the file while processes run, so it is mapped.
struct Limit {
    path: Text,
    mapping: Mapping,
}

impl Limit {
    fn open(path: Text) -> Option<Self> {
        let map = |file: File| file.stat().ok().filter(|stat| stat.size == 16).and(file.map(16, Access::Read).ok());
        let Some(mapping) = File::open(path.as_c_str(), Access::Read).ok().and_then(map) else {
            explain_refusal(&path, BROKEN);
            return None;
        };
        Some(Self { path, mapping })
    }

    fn bytes(&self) -> Option<u64> {
        // SAFETY: the mapping is this long, and relaxed loads are allowed on read-only memory.
        let words: &[AtomicU64; 2] = unsafe { &*self.mapping.start() };
        let content = words.each_ref().map(|word| word.load(Ordering::Relaxed).to_ne_bytes());
        let bytes = decode_limit(content.as_flattened());
        if bytes.is_none() {
            explain_refusal(&self.path, BROKEN);
        }
        bytes
    }
}

impl Share {
    pub fn new(uuid: Uuid) -> Self {
        Self { uuid, quota: None, is_unlimited: false }
    }

    #[inline(always)]
    pub fn reserve(&mut self, bytes: u64) -> bool {
        let Some(quota) = self.quota() else { return self.is_unlimited };
        let charge = bytes + quota.unpaid_overhead;
        let is_granted = quota.limit.bytes().is_some_and(|limit| quota.ledger.reserve(charge, limit));
        if is_granted {
            quota.unpaid_overhead = 0;
        }
        is_granted
    }

    /// Replaces a charge of `old` bytes by one of `new`, whatever the limit.
    pub fn exchange(&mut self, old: u64, new: u64) {
        if let Some(quota) = &mut self.quota {
            quota.ledger.exchange(old, new);
        }
    }

    /// The most that a memory query may show, or `None` to leave it alone. `free` is the most `reserve` would grant.
    pub fn report(&mut self) -> Option<Report> {
        const NOTHING_FREE: Report = Report { total: u64::MAX, free: 0 };
        let Some(quota) = self.quota() else { return (!self.is_unlimited).then_some(NOTHING_FREE) };
        match quota.limit.bytes() {
            None => Some(NOTHING_FREE),
            Some(NO_CEILING) => None,
            Some(total) => {
                let free = total.saturating_sub(quota.ledger.used()).saturating_sub(quota.unpaid_overhead);
                Some(Report { total, free })
            }
        }
    }

    fn quota(&mut self) -> Option<&mut Quota> {
        if self.quota.is_none() && !self.is_unlimited {
            self.open();
        }
        self.quota.as_mut()
    }

    #[cold]
    fn open(&mut self) -> Option<()> {
        let directory = Text::new(ROOT).then("/").then(self.uuid);
        let exists = |path: &Text| Stat::of_path(path.as_c_str()).map(drop);
        if exists(&directory) == Err(ENOENT) && exists(&Text::new(ROOT)).is_ok() {
            self.is_unlimited = true;
            return Some(());
        }
        let root = Stat::of_path(c"/").inspect_err(|_| explain_refusal("/", BROKEN)).ok()?.id;
        let name = Text::new("/").then_number(root.device).then("-").then_number(root.inode);
        let path = |kind| directory.clone().then("/").then(kind).then(&name);
        let limit = Limit::open(path(LIMITS))?;
        let ledger = Ledger::join(path(LEDGERS)).inspect_err(|fault| {
            explain_refusal(path(LEDGERS), if *fault == Fault::Full { "has no room for a process" } else { BROKEN });
        });
        self.quota = Some(Quota { limit, ledger: ledger.ok()?, unpaid_overhead: PROCESS_OVERHEAD });
        Some(())
    }
}
