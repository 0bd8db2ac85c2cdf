//! The node's API server, as JSON.

use serde_json::{Value, json};

use crate::{Node, wait_for};

impl Node {
    /// An error is the API server's message. `PATCH` is a merge patch.
    pub async fn request(&self, method: &str, path: &str, body: &Value) -> Result<Value, String> {
        self.send(method, path, body).await.map_err(|error| match error {
            kube::Error::Api(status) => status.message,
            other => other.to_string(),
        })
    }

    async fn send(&self, method: &str, path: &str, body: &Value) -> kube::Result<Value> {
        let content_type = if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let request = http::Request::builder().method(method).uri(path).header("content-type", content_type);
        let body = if body.is_null() { Vec::new() } else { body.to_string().into() };
        self.client().request(request.body(body).unwrap()).await
    }

    pub fn call(&self, method: &str, path: &str, body: &Value) -> Result<Value, String> {
        self.runtime.block_on(self.request(method, path, body))
    }

    /// Null only if the API server says that there is no such object. It waits out any other failure.
    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        wait_for(&format!("{path} can be read"), || match self.runtime.block_on(self.send("GET", path, &Value::Null)) {
            Ok(object) => Some(object),
            Err(kube::Error::Api(status)) if status.is_not_found() => Some(Value::Null),
            Err(_) => None,
        })
    }

    #[track_caller]
    pub fn list(&self, path: &str) -> Vec<Value> {
        wait_for(path, || self.get(path)["items"].as_array().cloned())
    }

    #[track_caller]
    pub fn create(&self, path: &str, object: &Value) -> Value {
        self.call("POST", path, object).unwrap()
    }

    #[track_caller]
    pub fn apply(&self, object: &Value) {
        self.try_sh("kubectl apply -f -", &object.to_string()).success();
    }

    /// Merges these fields into the default policy.
    #[track_caller]
    pub fn set_policy(&self, spec: Value) {
        self.call("PATCH", "/apis/vramshare.io/v1alpha1/gpusharingpolicies/default", &json!({"spec": spec})).unwrap();
    }

    pub fn slices(&self) -> Vec<Value> {
        self.list("/apis/resource.k8s.io/v1/resourceslices?fieldSelector=spec.driver%3Dgpu.vramshare.io")
    }

    pub fn devices(&self) -> Vec<Value> {
        self.slices()
            .iter()
            .flat_map(|slice| slice["spec"]["devices"].as_array().cloned().unwrap_or_default())
            .collect()
    }

    /// Waits until the first published device has this value at a JSON pointer. Null stands for no value.
    #[track_caller]
    pub fn wait_for_device(&self, pointer: &str, value: impl Into<Value>) {
        let value = value.into();
        let has_value = |device: &Value| *device.pointer(pointer).unwrap_or(&Value::Null) == value;
        crate::eventually(&format!("{pointer} is {value}"), || self.devices().first().is_some_and(has_value));
    }

    /// The Events of an object, a line each: reason and message.
    pub fn events(&self, name: &str) -> Vec<String> {
        let events = self.list(&format!("/api/v1/events?fieldSelector=involvedObject.name%3D{name}"));
        events
            .iter()
            .map(|event| format!("{}: {}", event["reason"].as_str().unwrap(), event["message"].as_str().unwrap()))
            .collect()
    }

    #[track_caller]
    pub fn wait_for_event(&self, name: &str, part: &str) -> String {
        wait_for(&format!("{name} has an Event with {part:?}"), || {
            self.events(name).into_iter().find(|event| event.contains(part))
        })
    }
}
