//! A container's share of one GPU, as the files under [`ROOT`] describe it.

use core::sync::atomic::{AtomicU64, Ordering};

use crate::exports::Exports;
use crate::layout::{BOUNDS_SUFFIX, Bounds, LEDGERS, LIMITS, PROCESS_OVERHEAD, ROOT, decode_limit};
use crate::ledger::{Fault, Ledger};
use crate::rm::{Handle, Report, Uuid};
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
    limit_path: Text,
    limit: Setting<2>,
    bounds: Option<Setting<3>>,
    ledger: Ledger,
    unpaid_overhead: u64,
}

/// A file of `WORDS` words. The node changes it while processes run, so it is mapped.
struct Setting<const WORDS: usize>(Mapping);

impl<const WORDS: usize> Setting<WORDS> {
    fn open(path: &Text) -> Option<Self> {
        let (mapping, _) = File::open(path.as_c_str(), Access::Read).ok()?.map_whole(8 * WORDS, Access::Read)?;
        Some(Self(mapping))
    }

    fn read(&self) -> [[u8; 8]; WORDS] {
        // SAFETY: the mapping is this long, and relaxed loads are allowed on read-only memory.
        let words: &[AtomicU64; WORDS] = unsafe { &*self.0.start() };
        words.each_ref().map(|word| word.load(Ordering::Relaxed).to_ne_bytes())
    }
}

impl Quota {
    fn ceiling(&self) -> Option<u64> {
        let bytes = decode_limit(self.limit.read().as_flattened());
        if bytes.is_none() {
            explain_refusal(&self.limit_path, BROKEN);
        }
        bytes
    }
}

impl Share {
    pub fn new(uuid: Uuid) -> Self {
        Self { uuid, quota: None, is_unlimited: false }
    }

    #[inline(always)]
    pub fn reserve(&mut self, client: Handle, bytes: u64) -> bool {
        let Some(quota) = self.quota() else { return self.is_unlimited };
        let charge = bytes + quota.unpaid_overhead;
        let is_granted = quota.ceiling().is_some_and(|limit| quota.ledger.reserve(charge, limit));
        if is_granted {
            quota.unpaid_overhead = 0;
            if let Some(exports) = &mut quota.ledger.exports {
                exports.note_own_client(client);
            }
        }
        is_granted
    }

    /// Replaces a charge of `old` bytes by one of `new`, whatever the limit.
    pub fn exchange(&mut self, old: u64, new: u64) {
        if let Some(quota) = &mut self.quota {
            quota.ledger.exchange(old, new);
        }
    }

    pub fn exports(&mut self) -> Option<&Exports> {
        self.quota()?.ledger.exports.as_ref()
    }

    /// What a memory query may show, or `None` to leave it alone. A process that only watches, as `nvidia-smi` does,
    /// will pay no overhead, and is shown none.
    pub fn report(&mut self, only_watches: bool) -> Option<Report> {
        const NOTHING_FREE: Report = Report { total: u64::MAX, most_free: 0, least_free: 0 };
        let Some(quota) = self.quota() else { return (!self.is_unlimited).then_some(NOTHING_FREE) };
        let Some(ceiling) = quota.ceiling() else { return Some(NOTHING_FREE) };
        let bounds = quota.bounds.as_ref().and_then(|file| Bounds::decode(file.read())).unwrap_or_default();
        let used = quota.ledger.used_lately().saturating_add(if only_watches { 0 } else { quota.unpaid_overhead });
        Some(Report {
            // CUDA reads the total once, so a borrower's must not be the ceiling of that moment.
            total: ceiling.max(bounds.limit),
            most_free: ceiling.saturating_sub(used),
            least_free: bounds.request.min(ceiling).saturating_sub(used),
        })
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
        let Some(limit) = Setting::open(&path(LIMITS)) else {
            explain_refusal(path(LIMITS), BROKEN);
            return None;
        };
        let bounds = Setting::open(&path(LIMITS).then(BOUNDS_SUFFIX));
        let ledger = Ledger::join(path(LEDGERS)).inspect_err(|fault| {
            explain_refusal(path(LEDGERS), if *fault == Fault::Full { "has no room for a process" } else { BROKEN });
        });
        self.quota = Some(Quota {
            limit_path: path(LIMITS),
            limit,
            bounds,
            ledger: ledger.ok()?,
            unpaid_overhead: PROCESS_OVERHEAD,
        });
        Some(())
    }
}
