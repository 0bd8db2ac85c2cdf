//! What something counts for in a quota.

use vramshare_api::Mib;
use vramshare_api::quota::Key;

/// Stands for an amount that cannot be told, such as a whole GPU while none is published. No budget has room for it.
pub const UNKNOWN: Mib = Mib::MAX;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Charge {
    pub reserved: Mib,
    pub limit: Mib,
}

impl Charge {
    pub const NONE: Self = Self::both(Mib(0));

    pub const fn both(amount: Mib) -> Self {
        Self { reserved: amount, limit: amount }
    }

    pub fn under(self, key: Key) -> Mib {
        match key {
            Key::Reserved => self.reserved,
            Key::Limits | Key::Hami => self.limit,
        }
    }

    /// The larger of each amount.
    pub fn max(self, other: Self) -> Self {
        Self { reserved: self.reserved.max(other.reserved), limit: self.limit.max(other.limit) }
    }

    /// By how much each amount exceeds the other's.
    pub fn above(self, other: Self) -> Self {
        Self { reserved: self.reserved - other.reserved, limit: self.limit - other.limit }
    }

    pub fn times(self, count: u64) -> Self {
        let times = |amount: Mib| Mib(amount.0.saturating_mul(count)).min(UNKNOWN);
        Self { reserved: times(self.reserved), limit: times(self.limit) }
    }
}

impl std::ops::Add for Charge {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { reserved: (self.reserved + other.reserved).min(UNKNOWN), limit: (self.limit + other.limit).min(UNKNOWN) }
    }
}

impl std::iter::Sum for Charge {
    fn sum<I: Iterator<Item = Self>>(charges: I) -> Self {
        charges.fold(Self::NONE, |sum, charge| sum + charge)
    }
}
