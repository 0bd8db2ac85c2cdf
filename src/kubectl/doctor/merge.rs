//! Says once what is true of many nodes.

use std::collections::HashMap;

use crate::finding::Finding;

/// Takes each finding with its node's name. Topics stay together, in the order in which they first appear.
pub fn across_nodes(by_node: Vec<(&str, Finding)>) -> Vec<Finding> {
    let mut distinct = Vec::new();
    let mut nodes_by_finding: HashMap<&Finding, Vec<String>> = HashMap::new();
    let mut topics = Vec::new();
    for (node, finding) in &by_node {
        if !topics.contains(&finding.topic) {
            topics.push(finding.topic);
        }
        if !nodes_by_finding.contains_key(finding) {
            distinct.push(finding);
        }
        nodes_by_finding.entry(finding).or_default().push(node.to_string());
    }

    let mut merged = Vec::new();
    for topic in topics {
        for &finding in distinct.iter().filter(|finding| finding.topic == topic) {
            let mut nodes = nodes_by_finding[finding].clone();
            // A node is named once, even if several of its GPUs gave this finding.
            nodes.dedup();
            merged.push(Finding { nodes, ..finding.clone() });
        }
    }
    merged
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::finding::Level;

    #[test]
    fn nodes_that_agree_share_a_line() {
        let good = Level::Ok.of("x", "good");
        let bad = Level::Fail.of("x", "bad");
        let other = Level::Ok.of("y", "other");
        let merged =
            across_nodes(vec![("a", good.clone()), ("a", good.clone()), ("a", other), ("b", bad), ("c", good)]);
        let line = |finding: &Finding| format!("{} {}", finding.nodes.join("+"), finding.message);
        assert_eq!(merged.iter().map(line).collect::<Vec<_>>(), ["a+c good", "b bad", "a other"]);
    }
}
