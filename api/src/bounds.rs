//! A request with its limit.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Mib;

/// The memory that is guaranteed, and the most that may be used.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bounds {
    pub request: Mib,
    /// `None` is no limit. A stored form must spell that out, so that damage cannot pass for it.
    #[serde(deserialize_with = "Option::deserialize")]
    pub limit: Option<Mib>,
}

impl Bounds {
    /// Exactly this much, with no borrowing.
    pub const fn fixed(amount: Mib) -> Self {
        Self { request: amount, limit: Some(amount) }
    }

    pub fn may_borrow(self) -> bool {
        self.limit != Some(self.request)
    }

    /// What each of a share's consumers gets.
    pub fn per_consumer(self, consumers: u32) -> Self {
        let part = |amount: Mib| Mib(amount.0 / u64::from(consumers));
        Self { request: part(self.request), limit: self.limit.map(part) }
    }

    /// With the limit held to the policy's `maxLimitRatio`.
    pub fn capped(self, ratio: Option<f64>) -> Self {
        let Some(ratio) = ratio else { return self };
        let cap = Mib((self.request.0 as f64 * ratio) as u64).max(self.request);
        Self { limit: Some(self.limit.map_or(cap, |limit| limit.min(cap))), ..self }
    }

    /// As it works out on a GPU of this size, where a larger limit is no limit.
    pub fn within(self, size: Mib) -> Self {
        Self { request: self.request.min(size), limit: self.limit.filter(|limit| *limit <= size) }
    }
}

/// A sum has a limit only if every term has one.
impl std::iter::Sum for Bounds {
    fn sum<I: Iterator<Item = Self>>(terms: I) -> Self {
        terms.fold(Self::fixed(Mib(0)), |sum, term| Self {
            request: sum.request + term.request,
            limit: sum.limit.zip(term.limit).map(|(first, second)| first + second),
        })
    }
}

impl fmt::Display for Bounds {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "request {}, limit {}", self.request, or_none(self.limit))
    }
}

/// An amount, or the word `none`.
pub fn or_none(amount: Option<Mib>) -> String {
    amount.map_or("none".into(), |amount| amount.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    const BORROWER: Bounds = Bounds { request: Mib::gib(8), limit: None };

    #[test]
    fn one_term_without_a_limit_leaves_the_sum_without() {
        let fixed = Bounds::fixed(Mib::gib(2));
        assert_eq!([fixed, fixed].into_iter().sum::<Bounds>(), Bounds::fixed(Mib::gib(4)));
        assert_eq!([fixed, BORROWER].into_iter().sum::<Bounds>().to_string(), "request 10Gi, limit none");
    }

    #[test]
    fn a_ratio_only_ever_lowers_a_limit() {
        assert_eq!(BORROWER.capped(Some(1.5)).limit, Some(Mib::gib(12)));
        assert_eq!(Bounds::fixed(Mib::gib(8)).capped(Some(1.5)), Bounds::fixed(Mib::gib(8)));
    }

    #[test]
    fn a_missing_limit_is_not_read_as_none() {
        assert!(serde_json::from_str::<Bounds>(r#"{"request": "8Gi"}"#).is_err());
        assert_eq!(serde_json::from_str::<Bounds>(r#"{"request": "8Gi", "limit": null}"#).unwrap(), BORROWER);
    }
}
