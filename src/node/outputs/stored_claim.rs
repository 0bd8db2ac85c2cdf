//! A ResourceClaim in the API server's protobuf, of which only our own entries in `status.devices` are changed.
//!
//! The server compares an allocation's opaque parameters byte for byte with those it has stored. Every kind of patch
//! takes them through JSON, which drops their spaces or sorts their keys, and is then refused for changing them.
//!
//! The field numbers are those of `generated.proto` in `k8s.io/api/resource/v1` and `k8s.io/apimachinery`.

use anyhow::{Context, Result};
use prost::Message;
use prost::encoding::{self, DecodeContext};

pub const CONTENT_TYPE: &str = "application/vnd.kubernetes.protobuf";
/// Stands before the envelope, a `runtime.Unknown`.
const MAGIC: &[u8] = b"k8s\0";
const ENVELOPE_OBJECT: u32 = 2;
const CLAIM_METADATA: u32 = 1;
const METADATA_UID: u32 = 5;
const CLAIM_STATUS: u32 = 3;
const STATUS_DEVICES: u32 = 4;

/// `AllocatedDeviceStatus`, as far as we write it.
#[derive(Clone, PartialEq, Message)]
pub struct Entry {
    #[prost(string, tag = "1")]
    pub driver: String,
    #[prost(string, tag = "2")]
    pub pool: String,
    #[prost(string, tag = "3")]
    pub device: String,
    #[prost(message, optional, tag = "5")]
    pub data: Option<RawExtension>,
    #[prost(string, optional, tag = "7")]
    pub share_id: Option<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct RawExtension {
    #[prost(bytes = "vec", tag = "1")]
    pub json: Vec<u8>,
}

/// The claim with `wanted` in place of the entries that `is_ours` picks. `None` if it has them, or has another UID.
pub fn with_entries(
    stored: &[u8],
    uid: &str,
    wanted: &[Entry],
    is_ours: impl Fn(&Entry) -> bool,
) -> Result<Option<Vec<u8>>> {
    let mut envelope = Fields::split(stored.strip_prefix(MAGIC).context("the claim is not in protobuf")?)?;
    let mut claim = Fields::split(&envelope.one(ENVELOPE_OBJECT))?;
    let mut status = Fields::split(&claim.one(CLAIM_STATUS))?;
    let (mut ours, mut entries) = (Vec::new(), Vec::new());
    for encoded in status.all(STATUS_DEVICES) {
        let entry = Entry::decode(&*encoded)?;
        if is_ours(&entry) { ours.push(entry) } else { entries.push(encoded) }
    }
    if ours == wanted || Fields::split(&claim.one(CLAIM_METADATA))?.one(METADATA_UID) != uid.as_bytes() {
        return Ok(None);
    }
    entries.extend(wanted.iter().map(Message::encode_to_vec));
    status.set(STATUS_DEVICES, &entries);
    claim.set(CLAIM_STATUS, &[status.join()]);
    envelope.set(ENVELOPE_OBJECT, &[claim.join()]);
    Ok(Some([MAGIC, &envelope.join()].concat()))
}

/// A message's fields by number, each as it was encoded. A derived type would lose those that a newer server adds.
struct Fields(Vec<(u32, Vec<u8>)>);

impl Fields {
    fn split(mut rest: &[u8]) -> Result<Self> {
        let mut fields = Vec::new();
        while !rest.is_empty() {
            let start = rest;
            let (number, wire_type) = encoding::decode_key(&mut rest)?;
            encoding::skip_field(wire_type, number, &mut rest, DecodeContext::default())?;
            fields.push((number, start[..start.len() - rest.len()].to_vec()));
        }
        Ok(Self(fields))
    }

    /// The contents of the strings or messages with this number.
    fn all(&self, wanted: u32) -> Vec<Vec<u8>> {
        let content = |mut field: &[u8]| {
            encoding::decode_key(&mut field).and_then(|_| encoding::decode_varint(&mut field)).ok()?;
            Some(field.to_vec())
        };
        self.0.iter().filter(|(number, _)| *number == wanted).filter_map(|(_, field)| content(field)).collect()
    }

    fn one(&self, number: u32) -> Vec<u8> {
        self.all(number).pop().unwrap_or_default()
    }

    fn set(&mut self, number: u32, contents: &[Vec<u8>]) {
        self.0.retain(|field| field.0 != number);
        for content in contents {
            let mut field = Vec::new();
            encoding::bytes::encode(number, content, &mut field);
            self.0.push((number, field));
        }
    }

    fn join(&self) -> Vec<u8> {
        self.0.iter().flat_map(|(_, field)| field).copied().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(fields: &[(u32, &[Vec<u8>])]) -> Vec<u8> {
        let mut message = Fields(Vec::new());
        fields.iter().for_each(|(number, contents)| message.set(*number, contents));
        message.join()
    }

    /// Its status also has a field that we do not know.
    fn stored(entries: &[Vec<u8>]) -> Vec<u8> {
        let status = message(&[(99, &[b"newer".into()]), (STATUS_DEVICES, entries)]);
        let claim =
            message(&[(CLAIM_METADATA, &[message(&[(METADATA_UID, &[b"u".into()])])]), (CLAIM_STATUS, &[status])]);
        [MAGIC, &message(&[(ENVELOPE_OBJECT, &[claim])])].concat()
    }

    #[test]
    fn only_our_entries_change_and_only_in_the_claim_that_was_prepared() {
        let ours = |device: &str| Entry { driver: "ours".into(), device: device.into(), ..Entry::default() };
        let theirs = message(&[(1, &[b"theirs".into()]), (6, &[b"network data".into()])]);
        let change = |claim: &[u8], uid| with_entries(claim, uid, &[ours("new")], |it| it.driver == "ours").unwrap();
        let before = stored(&[ours("old").encode_to_vec(), theirs.clone()]);
        let after = stored(&[theirs, ours("new").encode_to_vec()]);

        assert_eq!(change(&before, "u"), Some(after.clone()));
        assert_eq!((change(&after, "u"), change(&before, "another")), (None, None));
        assert!(with_entries(&before[..before.len() - 1], "u", &[], |_| true).is_err());
    }
}
