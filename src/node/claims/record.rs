//! A prepared claim's record on disk. It is in our own types, so that no upstream change alters the format.

use std::path::Path;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use vramshare_api::{Mib, Mode};
use vramshare_enforce::share::Share;

pub const VERSION: u64 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Record {
    pub version: u64,
    pub uid: String,
    pub namespace: String,
    pub name: String,
    pub grants: Vec<Grant>,
}

/// One of our GPUs in the claim's allocation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Grant {
    /// The name by which containers ask for it.
    pub request_name: String,
    pub gpu: String,
    pub share_id: Option<String>,
    pub access: Access,
    /// `None` means no hook and no library. It must be spelt out, so that damage cannot pass for it.
    #[serde(deserialize_with = "Option::deserialize")]
    pub budget: Option<Budget>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Access {
    Shared {
        reserved: Mib,
    },
    /// The GPU was offered only whole.
    Exclusive,
    Admin,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Budget {
    pub request: Mib,
    #[serde(deserialize_with = "Option::deserialize")]
    pub limit: Option<Mib>,
    pub consumers: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Unreadable {
    Damaged(String),
    Newer(u64),
}

impl std::fmt::Display for Unreadable {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Damaged(cause) => write!(formatter, "is damaged ({cause})"),
            Self::Newer(version) => write!(formatter, "has format {version}, from a newer release"),
        }
    }
}

impl Record {
    pub fn read(path: &Path, uid: &str) -> Result<Self, Unreadable> {
        Self::parse(&std::fs::read(path).map_err(|error| Unreadable::Damaged(error.to_string()))?, uid)
    }

    fn parse(json: &[u8], uid: &str) -> Result<Self, Unreadable> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        let parse = || {
            let record: Self = serde_json::from_slice(json)?;
            ensure!(
                record.version == VERSION && record.uid == uid && !record.grants.is_empty(),
                "it is not this claim's"
            );
            Ok(record)
        };
        parse().map_err(|error| match serde_json::from_slice(json) {
            Ok(Versioned { version }) if version > VERSION => Unreadable::Newer(version),
            _ => Unreadable::Damaged(error.to_string()),
        })
    }

    pub fn full_name(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    /// Budgets are not compared: a later policy must not change what a prepared claim was given.
    pub fn has_allocation_of(&self, other: &Self) -> bool {
        let allocation = |grant: &Grant| Grant { budget: None, ..grant.clone() };
        self.grants.iter().map(allocation).eq(other.grants.iter().map(allocation))
    }

    /// Each once, without those of admin access.
    pub fn held_gpus(&self) -> std::collections::BTreeSet<&str> {
        self.grants.iter().filter(|grant| grant.access != Access::Admin).map(|grant| &*grant.gpu).collect()
    }
}

impl Grant {
    pub fn share(&self, index: usize, mode: Mode) -> Option<Share> {
        let Budget { request, limit, consumers } = self.budget?;
        Some(Share { index, gpu: self.gpu.clone(), request, limit, consumers, mode })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every later release must open this.
    const FORMAT_1: &str = r#"{"version": 1, "uid": "u", "namespace": "team", "name": "model", "grants": [
        {"requestName": "gpu", "gpu": "GPU-a", "shareId": "s", "access": {"shared": {"reserved": "8Gi"}},
         "budget": {"request": "8Gi", "limit": null, "consumers": 2}},
        {"requestName": "big", "gpu": "GPU-b", "shareId": null, "access": "exclusive", "budget": null},
        {"requestName": "watch", "gpu": "GPU-a", "shareId": null, "access": "admin", "budget": null}]}"#;

    #[test]
    fn format_1_opens_whole() {
        let record = Record::parse(FORMAT_1.as_bytes(), "u").unwrap();
        assert_eq!(record.grants[0].budget, Some(Budget { request: Mib::gib(8), limit: None, consumers: 2 }));
        assert_eq!(serde_json::json!(record), FORMAT_1.parse::<serde_json::Value>().unwrap());
    }

    #[test]
    fn damage_never_passes_for_a_record() {
        let truncated = (0..FORMAT_1.len()).map(|length| FORMAT_1[..length].to_owned());
        let edited = [FORMAT_1.replace(r#""limit": null, "#, ""), FORMAT_1.replace(r#", "budget": null"#, "")];
        for text in truncated.chain(edited) {
            assert!(matches!(Record::parse(text.as_bytes(), "u"), Err(Unreadable::Damaged(_))), "{text}");
        }
        assert_eq!(Record::parse(br#"{"version": 2, "other": []}"#, "u"), Err(Unreadable::Newer(2)));
    }
}
