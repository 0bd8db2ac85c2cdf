//! A prepared claim, and its record on disk. The types are our own, so that no upstream change alters the format.
//!
//! Every release writes the fields of format 1 with their meaning, and reads past fields that it does not know. So an
//! older release can count and limit a newer one's claim.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};
use vramshare_api::{Bounds, Mib};

pub const VERSION: u64 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PreparedClaim {
    pub version: u64,
    pub uid: String,
    pub namespace: String,
    pub name: String,
    #[serde(rename = "grants")]
    pub devices: Vec<PreparedDevice>,
}

/// One of our GPUs in the claim's allocation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PreparedDevice {
    /// The name by which containers ask for it.
    pub request_name: String,
    pub gpu: String,
    /// The scheduler's name for the allocation.
    pub share_id: Option<String>,
    pub access: Access,
    /// `None` is the whole GPU, with no limit. A record must spell that out, so that damage cannot pass for it.
    #[serde(rename = "budget", deserialize_with = "Option::deserialize")]
    pub resources: Option<Resources>,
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

/// All that a share has.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Resources {
    #[serde(flatten)]
    pub memory: Bounds,
    /// How many containers may hold it at once.
    pub consumers: u32,
}

impl Resources {
    pub fn per_consumer(self) -> Bounds {
        self.memory.per_consumer(self.consumers)
    }
}

/// A share's name on the node: its claim's UID and its index among that claim's devices.
pub fn share_key(claim: &str, index: usize) -> String {
    format!("{claim}.{index}")
}

/// Why a record cannot be used.
#[derive(Clone, Debug, PartialEq)]
pub enum Unreadable {
    Damaged(String),
    Newer(u64),
}

impl fmt::Display for Unreadable {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Damaged(cause) => write!(formatter, "is damaged ({cause})"),
            Self::Newer(version) => write!(formatter, "has format {version}, from a newer release"),
        }
    }
}

impl PreparedClaim {
    pub fn from_record(json: &[u8], uid: &str) -> Result<Self, Unreadable> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        let cause = match serde_json::from_slice::<Self>(json) {
            Ok(claim) if claim.uid == uid && claim.is_sane() => return Ok(claim),
            Ok(_) => "it is not this claim's".to_owned(),
            Err(error) => error.to_string(),
        };
        match serde_json::from_slice(json) {
            Ok(Versioned { version }) if version > VERSION => Err(Unreadable::Newer(version)),
            _ => Err(Unreadable::Damaged(cause)),
        }
    }

    fn is_sane(&self) -> bool {
        self.version > 0 && !self.devices.is_empty() && self.shares().all(|(.., resources)| resources.consumers > 0)
    }

    pub fn full_name(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    /// Resources are not compared, since a later policy must not change what a prepared claim was given.
    pub fn has_allocation_of(&self, other: &Self) -> bool {
        let allocation = |device: &PreparedDevice| PreparedDevice { resources: None, ..device.clone() };
        self.devices.iter().map(allocation).eq(other.devices.iter().map(allocation))
    }

    /// Each once, without those of admin access.
    pub fn held_gpus(&self) -> BTreeSet<&str> {
        self.devices.iter().filter(|device| device.access != Access::Admin).map(|device| &*device.gpu).collect()
    }

    /// The devices that have a request or a limit: the index, the GPU and the resources of each.
    pub fn shares(&self) -> impl Iterator<Item = (usize, &str, Resources)> {
        self.devices.iter().enumerate().filter_map(|(index, device)| Some((index, &*device.gpu, device.resources?)))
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

    fn read(text: &str) -> Result<PreparedClaim, Unreadable> {
        PreparedClaim::from_record(text.as_bytes(), "u")
    }

    #[test]
    fn format_1_opens_whole() {
        let claim = read(FORMAT_1).unwrap();
        let memory = Bounds { request: Mib::gib(8), limit: None };
        assert_eq!(claim.devices[0].resources, Some(Resources { memory, consumers: 2 }));
        assert_eq!(serde_json::json!(claim), FORMAT_1.parse::<serde_json::Value>().unwrap());
    }

    #[test]
    fn a_newer_record_is_read_by_the_fields_of_format_1() {
        let newer = FORMAT_1
            .replace(r#""version": 1"#, r#""version": 2, "priority": 7"#)
            .replace(r#""consumers": 2"#, r#""consumers": 2, "compute": {"request": 30}"#);
        assert_eq!(read(&newer).unwrap().devices, read(FORMAT_1).unwrap().devices);
        assert_eq!(read(r#"{"version": 2, "other": []}"#), Err(Unreadable::Newer(2)));
    }

    #[test]
    fn damage_never_passes_for_a_record() {
        let truncated = (0..FORMAT_1.len()).map(|length| FORMAT_1[..length].to_owned());
        let edited = [
            FORMAT_1.replace(r#""limit": null, "#, ""),
            FORMAT_1.replace(r#", "budget": null"#, ""),
            FORMAT_1.replace(r#""consumers": 2"#, r#""consumers": 0"#),
        ];
        for text in truncated.chain(edited) {
            assert!(matches!(read(&text), Err(Unreadable::Damaged(_))), "{text}");
        }
    }
}
