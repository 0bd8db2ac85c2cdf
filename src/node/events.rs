//! Kubernetes Events, logged at once and sent in the background.

use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::api::events::v1::Event;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta};
use k8s_openapi::jiff::Timestamp;
use kube::{Api, Client};
use tokio::sync::mpsc;
use vramshare_api::DRIVER;
use vramshare_api::report::Reason;

use crate::client::{RETRY_PAUSE, write_api};

/// Past this many unsent Events, further ones are only logged.
const BACKLOG: usize = 256;
const MAX_NOTE_BYTES: usize = 1024;

#[derive(Clone)]
pub struct Events {
    node: String,
    queue: mpsc::Sender<Event>,
}

impl Events {
    pub fn start(client: Client, node: &str) -> Self {
        let (queue, mut queued) = mpsc::channel::<Event>(BACKLOG);
        tokio::spawn(async move {
            while let Some(event) = queued.recv().await {
                send(&client, &event).await;
            }
        });
        Self { node: node.into(), queue }
    }

    pub fn on_node(&self, reason: Reason, message: String) {
        tracing::warn!(%reason, "{message}");
        // `kubectl describe node` finds Events whose UID is the node's name, as the kubelet's are.
        self.push("Node", None, &self.node, &self.node, reason, &message);
    }

    pub fn on_pod(&self, namespace: &str, pod: &str, uid: &str, reason: Reason, message: String) {
        tracing::warn!(%reason, pod = format!("{namespace}/{pod}"), "{message}");
        self.push("Pod", Some(namespace), pod, uid, reason, &message);
    }

    fn push(&self, kind: &str, namespace: Option<&str>, name: &str, uid: &str, reason: Reason, message: &str) {
        let is_good_news = matches!(reason, Reason::EnforcementOn | Reason::GpuRecovered);
        let _ = self.queue.try_send(Event {
            metadata: ObjectMeta {
                generate_name: Some("vramshare-".into()),
                namespace: Some(namespace.unwrap_or("default").into()),
                ..Default::default()
            },
            regarding: Some(ObjectReference {
                api_version: Some("v1".into()),
                kind: Some(kind.into()),
                namespace: namespace.map(String::from),
                name: Some(name.into()),
                uid: Some(uid.into()),
                ..Default::default()
            }),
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

/// Outlasts an outage of the API server, and gives up on a refusal.
async fn send(client: &Client, event: &Event) {
    let api = Api::<Event>::namespaced(client.clone(), event.metadata.namespace.as_deref().unwrap_or_default());
    loop {
        match write_api(api.create(&Default::default(), event)).await {
            Some(Ok(_)) => return,
            Some(Err(refusal)) => return tracing::warn!("an Event was refused: {}", refusal.message),
            None => tokio::time::sleep(RETRY_PAUSE).await,
        }
    }
}
