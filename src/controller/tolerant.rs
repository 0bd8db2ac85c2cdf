//! Decoding that no tenant can make fail. One object that cannot be decoded would stop the watch of its whole kind.

use std::borrow::Cow;

use kube::Resource;
use kube::api::ObjectMeta;
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

/// Deeper than any field that is read, and within what serde_json decodes.
const MAX_DEPTH: usize = 64;

/// If need be, an object loses its `managedFields`, and what is nested too deeply in opaque parameters.
#[derive(Clone, Debug, Serialize)]
pub struct Tolerant<K>(pub K);

impl<'de, K: DeserializeOwned> Deserialize<'de> for Tolerant<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = Box::<RawValue>::deserialize(deserializer)?;
        let trimmed = |_| {
            let mut object: Value = serde_json::from_str(&shallow(text.get()))?;
            object["metadata"]["managedFields"] = Value::Null;
            serde_json::from_value(object)
        };
        serde_json::from_str(text.get()).or_else(trimmed).map(Self).map_err(D::Error::custom)
    }
}

/// Empties the arrays and objects at [`MAX_DEPTH`].
fn shallow(json: &str) -> String {
    let (mut depth, mut is_quoted, mut is_escaped) = (0, false, false);
    let is_kept = |letter: &char| {
        let before = depth;
        match letter {
            _ if is_escaped => is_escaped = false,
            '\\' => is_escaped = true,
            '"' => is_quoted = !is_quoted,
            '[' | '{' if !is_quoted => depth += 1,
            ']' | '}' if !is_quoted => depth -= 1,
            _ => {}
        }
        depth.min(before) < MAX_DEPTH
    };
    json.chars().filter(is_kept).collect()
}

impl<K: Resource<DynamicType = ()>> Resource for Tolerant<K> {
    type DynamicType = ();
    type Scope = K::Scope;

    fn kind((): &()) -> Cow<'_, str> {
        K::kind(&())
    }

    fn group((): &()) -> Cow<'_, str> {
        K::group(&())
    }

    fn version((): &()) -> Cow<'_, str> {
        K::version(&())
    }

    fn plural((): &()) -> Cow<'_, str> {
        K::plural(&())
    }

    fn meta(&self) -> &ObjectMeta {
        self.0.meta()
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.0.meta_mut()
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::resource::v1::ResourceClaim;

    use super::*;

    #[test]
    fn deep_parameters_and_a_strange_time_leave_the_rest_readable() {
        let deep = format!(r#"{}"\"]"{}"#, r#"{"a":["#.repeat(200), "]}".repeat(200));
        let text = format!(
            r#"{{"metadata": {{"managedFields": [{{"time": "9999-12-31T23:59:59Z"}}], "name": "deep"}}, "spec": {{"devices":
            {{"config": [{{"opaque": {{"driver": "other", "parameters": {deep}}}}}], "requests": [{{"name": "gpu"}}]}}}}}}"#
        );
        assert!(serde_json::from_str::<ResourceClaim>(&text).is_err());
        let Tolerant::<ResourceClaim>(claim) = serde_json::from_str(&text).unwrap();
        assert_eq!(claim.spec.unwrap().devices.unwrap().requests.unwrap()[0].name, "gpu");
    }
}
