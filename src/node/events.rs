//! Kubernetes Events, logged at once and sent in the background.

use anyhow::Result;
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::api::events::v1::Event;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta};
use k8s_openapi::jiff::Timestamp;
use kube::{Api, Client};
use tokio::sync::mpsc;
use vramshare_api::DRIVER;
use vramshare_api::report::{EventDetails, Reason};

use crate::client::{WriteOutcome, retry_pause, write_api};

/// Past this many unsent Events, further ones are only logged.
const BACKLOG: usize = 256;
const MAX_NOTE_BYTES: usize = 1024;

#[derive(Clone)]
pub struct Events {
    node: String,
    queue: mpsc::Sender<Event>,
}

/// What an Event says.
#[derive(Clone, PartialEq)]
pub struct Notice {
    pub reason: Reason,
    pub message: String,
    pub details: EventDetails,
}

impl Notice {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), details: EventDetails::default() }
    }
}

impl Events {
    /// Also gives the queue for [`send_all`].
    pub fn new(node: &str) -> (Self, mpsc::Receiver<Event>) {
        let (queue, unsent) = mpsc::channel(BACKLOG);
        (Self { node: node.into(), queue }, unsent)
    }

    pub fn on_node(&self, notice: Notice) {
        tracing::warn!(reason = %notice.reason, "{}", notice.message);
        // `kubectl describe node` finds Events whose UID is the node's name, as the kubelet's are.
        self.push(reference("Node", None, &self.node, &self.node), notice);
    }

    pub fn on_pod(&self, namespace: &str, pod: &str, uid: &str, notice: Notice) {
        tracing::warn!(reason = %notice.reason, pod = format!("{namespace}/{pod}"), "{}", notice.message);
        self.push(reference("Pod", Some(namespace), pod, uid), notice);
    }

    fn push(&self, regarding: ObjectReference, Notice { reason, message, details }: Notice) {
        let is_good_news = matches!(reason, Reason::EnforcementOn | Reason::GpuRecovered);
        let _ = self.queue.try_send(Event {
            metadata: ObjectMeta {
                generate_name: Some("vramshare-".into()),
                namespace: regarding.namespace.clone().or(Some("default".into())),
                annotations: Some(details.into_annotations()),
                ..Default::default()
            },
            regarding: Some(regarding),
            event_time: Some(MicroTime(Timestamp::now())),
            type_: Some(if is_good_news { "Normal" } else { "Warning" }.into()),
            action: Some("ShareGpu".into()),
            reason: Some(reason.to_string()),
            note: Some(message[..message.floor_char_boundary(MAX_NOTE_BYTES)].into()),
            reporting_controller: Some(DRIVER.into()),
            reporting_instance: Some(self.node.chars().take(128).collect()),
            ..Default::default()
        });
    }
}

fn reference(kind: &str, namespace: Option<&str>, name: &str, uid: &str) -> ObjectReference {
    ObjectReference {
        api_version: Some("v1".into()),
        kind: Some(kind.into()),
        namespace: namespace.map(String::from),
        name: Some(name.into()),
        uid: Some(uid.into()),
        ..Default::default()
    }
}

pub async fn send_all(client: Client, mut unsent: mpsc::Receiver<Event>) -> Result<()> {
    while let Some(event) = unsent.recv().await {
        send(&client, &event).await;
    }
    Ok(())
}

/// Outlasts an outage of the API server, and gives up on a refusal.
async fn send(client: &Client, event: &Event) {
    let api = Api::<Event>::namespaced(client.clone(), event.metadata.namespace.as_deref().unwrap_or_default());
    loop {
        match write_api(api.create(&Default::default(), event)).await {
            WriteOutcome::Accepted => return,
            WriteOutcome::Refused(refusal) => return tracing::warn!("an Event was refused: {}", refusal.message),
            WriteOutcome::Unavailable => tokio::time::sleep(retry_pause()).await,
        }
    }
}
