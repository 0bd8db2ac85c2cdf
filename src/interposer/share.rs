//! A container's share of one GPU, as the files under [`ROOT`] describe it.

use core::sync::atomic::{AtomicU64, Ordering};

use crate::exports::Exports;
use crate::layout::{BOUNDS_SUFFIX, Bounds, LEDGER, LIMIT, PROCESS_OVERHEAD, ROOT, decode_limit};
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

#[inline(always)]
fn ceiling(limit: &Setting<2>, path: &Text) -> Option<u64> {
    let bytes = decode_limit(limit.read().as_flattened());
    if bytes.is_none() {
        explain_refusal(path, BROKEN);
    }
    bytes
}

impl Share {
    pub fn new(uuid: Uuid) -> Self {
        Self { uuid, quota: None, is_unlimited: false }
    }

    #[inline(always)]
    pub fn reserve(&mut self, client: Handle, bytes: u64) -> bool {
        let Some(quota) = self.quota() else { return self.is_unlimited };
        let Quota { limit_path, limit, ledger, unpaid_overhead, .. } = quota;
        ledger.exports.iter().for_each(|exports| exports.exchange_pending(0, bytes));
        let is_granted = ledger.reserve(bytes + *unpaid_overhead, || ceiling(limit, limit_path).unwrap_or(0));
        match (&mut ledger.exports, is_granted) {
            (Some(exports), true) => exports.note_own_client(client),
            (Some(exports), false) => exports.exchange_pending(bytes, 0),
            (None, _) => {}
        }
        if is_granted {
            *unpaid_overhead = 0;
        }
        is_granted
    }

    /// Follows the driver's answer to a reservation: it has granted `held` bytes.
    #[inline(always)]
    pub fn settle(&mut self, reserved: u64, held: u64) {
        let Some(Quota { ledger, .. }) = &mut self.quota else { return };
        if held != reserved {
            ledger.exchange(reserved, held);
        }
        ledger.exports.iter().for_each(|exports| exports.exchange_pending(reserved, 0));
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
        let Some(ceiling) = ceiling(&quota.limit, &quota.limit_path) else { return Some(NOTHING_FREE) };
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
        let path = |name| directory.clone().then("/").then(name);
        let Some(limit) = Setting::open(&path(LIMIT)) else {
            explain_refusal(path(LIMIT), BROKEN);
            return None;
        };
        let bounds = Setting::open(&path(LIMIT).then(BOUNDS_SUFFIX));
        let ledger = Ledger::join(path(LEDGER)).inspect_err(|fault| {
            explain_refusal(path(LEDGER), if *fault == Fault::Full { "has no room for a process" } else { BROKEN });
        });
        self.quota = Some(Quota {
            limit_path: path(LIMIT),
            limit,
            bounds,
            ledger: ledger.ok()?,
            unpaid_overhead: PROCESS_OVERHEAD,
        });
        Some(())
    }
}
