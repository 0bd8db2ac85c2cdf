//! Summaries of the objects of one kind, by namespace and name. Whole objects would take ten times the memory.

use std::collections::{BTreeMap, BTreeSet};

use kube::runtime::watcher::Event;
use kube::{Resource, ResourceExt};

pub struct Row<T> {
    /// The object's `resourceVersion`.
    pub version: String,
    pub summary: T,
}

/// Objects without a namespace are under the empty one.
type Rows<T> = BTreeMap<String, BTreeMap<String, Box<Row<T>>>>;

pub struct Table<T> {
    rows: Rows<T>,
    /// A list that is under way. It replaces the rows once it is whole.
    listing: Rows<T>,
    pub is_listed: bool,
}

/// What an event did.
pub struct Change<T> {
    pub namespaces: BTreeSet<String>,
    /// The rows that went or were replaced, with their namespaces and names.
    pub old: Vec<(String, String, T)>,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { rows: Rows::new(), listing: Rows::new(), is_listed: false }
    }
}

impl<T> Table<T> {
    /// An object that has no summary is left out.
    pub fn apply<K: Resource>(&mut self, event: Event<K>, summarize: impl Fn(&K) -> Option<T>) -> Change<T> {
        let mut change = Change { namespaces: BTreeSet::new(), old: Vec::new() };
        let mut update = |rows: &mut Rows<T>, object: &K, summary: Option<T>| {
            let (namespace, name) = (object.namespace().unwrap_or_default(), object.name_any());
            let version = object.resource_version().unwrap_or_default();
            let (is_kept, named) = (summary.is_some(), rows.entry(namespace.clone()).or_default());
            let old = match summary {
                Some(summary) => named.insert(name.clone(), Box::new(Row { version, summary })),
                None => named.remove(&name),
            };
            if named.is_empty() {
                rows.remove(&namespace);
            }
            change.namespaces.extend((is_kept || old.is_some()).then(|| namespace.clone()));
            change.old.extend(old.map(|old| (namespace, name, old.summary)));
        };
        match event {
            Event::Apply(object) => update(&mut self.rows, &object, summarize(&object)),
            Event::Delete(object) => update(&mut self.rows, &object, None),
            Event::Init => self.listing.clear(),
            Event::InitApply(object) => {
                update(&mut self.listing, &object, summarize(&object));
                change.namespaces.clear();
            }
            Event::InitDone => {
                let old = std::mem::replace(&mut self.rows, std::mem::take(&mut self.listing));
                change.namespaces.extend(old.keys().chain(self.rows.keys()).cloned());
                for (namespace, named) in old {
                    change.old.extend(named.into_iter().map(|(name, row)| (namespace.clone(), name, row.summary)));
                }
                self.is_listed = true;
            }
        }
        change
    }

    pub fn get(&self, namespace: &str, name: &str) -> Option<&Row<T>> {
        Some(self.rows.get(namespace)?.get(name)?)
    }

    pub fn within(&self, namespace: &str) -> impl Iterator<Item = (&str, &T)> + use<'_, T> {
        self.rows.get(namespace).into_iter().flatten().map(|(name, row)| (name.as_str(), &row.summary))
    }

    pub fn namespaces(&self) -> impl Iterator<Item = &String> {
        self.rows.keys()
    }
}
