//! Events that tell a pod why it waits. They are sent apart from the decisions, which must not wait for them.

use std::collections::{BTreeMap, HashMap};

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::api::events::v1::Event;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta};
use k8s_openapi::jiff::Timestamp;
use tokio::sync::watch;
use tokio::time::{Duration, timeout};
use vramshare_api::quota::{CONTROLLER, WAITING};

use crate::tolerant::Tolerant;
use crate::writes::Writes;

const AT_ONCE: usize = 8;
const PATIENCE: Duration = Duration::from_secs(30);
const MAX_NOTE_BYTES: usize = 1024;

pub struct Notice {
    pub pod: String,
    pub uid: String,
    pub reason: &'static str,
    pub message: String,
    /// A pod is told again only when this changes, and not each time that a figure in the message does.
    pub gist: String,
}

struct Entry {
    notice: Notice,
    is_sent: bool,
}

/// What holds now, by namespace and pod UID.
#[derive(Default)]
pub struct Notices(watch::Sender<BTreeMap<String, HashMap<String, Entry>>>);

impl Notices {
    /// Replaces a namespace's notices.
    pub fn set(&self, namespace: &str, notices: Vec<Notice>) {
        self.0.send_modify(|all| {
            let old = all.remove(namespace).unwrap_or_default();
            let entry = |notice: Notice| {
                let is_sent = old.get(&notice.uid).is_some_and(|old| old.is_sent && old.notice.gist == notice.gist);
                (notice.uid.clone(), Entry { notice, is_sent })
            };
            if !notices.is_empty() {
                all.insert(namespace.into(), notices.into_iter().map(entry).collect());
            }
        });
    }

    /// How many pods wait for room, by namespace.
    pub fn waiting(&self) -> BTreeMap<String, usize> {
        let count = |entries: &HashMap<_, Entry>| entries.values().filter(|it| it.notice.reason == WAITING).count();
        self.0.borrow().iter().map(|(namespace, entries)| (namespace.clone(), count(entries))).collect()
    }

    pub async fn send_all(&self, writes: &Writes<'_>, instance: &str) {
        let mut changes = self.0.subscribe();
        loop {
            let send = async |(namespace, event): (String, Event)| {
                let writes = Writes { namespace: &namespace, ..*writes };
                let (api, options, event) = (writes.api(), Default::default(), Tolerant(event));
                // A failure is logged and counted. It must not hold up the Events of other namespaces for long.
                let _ = timeout(PATIENCE, writes.send("create an Event", || api.create(&options, &event))).await;
            };
            stream::iter(self.take_unsent(instance)).for_each_concurrent(AT_ONCE, send).await;
            let _ = changes.changed().await;
        }
    }

    fn take_unsent(&self, instance: &str) -> Vec<(String, Event)> {
        let mut events = Vec::new();
        self.0.send_if_modified(|all| {
            for (namespace, entries) in all {
                for entry in entries.values_mut().filter(|entry| !entry.is_sent) {
                    entry.is_sent = true;
                    events.push((namespace.clone(), event(namespace, &entry.notice, instance)));
                }
            }
            false
        });
        events
    }
}

fn event(namespace: &str, Notice { pod, uid, reason, message, .. }: &Notice, instance: &str) -> Event {
    Event {
        metadata: ObjectMeta { generate_name: Some("vramshare-".into()), ..Default::default() },
        regarding: Some(ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Pod".into()),
            namespace: Some(namespace.into()),
            name: Some(pod.clone()),
            uid: Some(uid.clone()),
            ..Default::default()
        }),
        event_time: Some(MicroTime(Timestamp::now())),
        type_: Some("Warning".into()),
        action: Some("Admit".into()),
        reason: Some((*reason).into()),
        note: Some(message[..message.floor_char_boundary(MAX_NOTE_BYTES)].into()),
        reporting_controller: Some(format!("vramshare.io/{CONTROLLER}")),
        reporting_instance: Some(instance.into()),
        ..Default::default()
    }
}
