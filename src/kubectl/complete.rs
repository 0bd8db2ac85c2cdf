//! Completions. For `kubectl vram <TAB>`, kubectl runs this program under another name with the words typed so far.

use std::path::Path;
use std::time::Duration;

use clap::{Arg, Command, CommandFactory, FromArgMatches};

use crate::cli::Cli;
use crate::cluster::{CORE, Cluster, DRA};
use crate::connection::Connection;
use crate::terminal::clean;

const NAME_FOR_KUBECTL: &str = "kubectl_complete-vram";
const LOOK_UP_TIMEOUT: Duration = Duration::from_secs(2);

/// The script for the program under its own name.
pub fn script(shell: clap_complete::Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "kubectl-vram", &mut script);
    String::from_utf8_lossy(&script).into()
}

pub fn words_from_kubectl() -> Option<Vec<String>> {
    let mut arguments = std::env::args_os();
    let is_asked = Path::new(&arguments.next()?).file_stem()? == NAME_FOR_KUBECTL;
    is_asked.then(|| arguments.map(|word| word.to_string_lossy().into()).collect())
}

/// A line for each way to finish the last word, and then a directive: 0 lets the shell offer files, and 4 does not.
pub async fn answer(words: &[String]) -> String {
    let (last, before) = words.split_last().map_or(("", words), |(last, before)| (last, before));
    let mut before = before.to_vec();
    let partial = match last.split_once('=') {
        Some((flag, value)) if flag.starts_with('-') => {
            before.push(flag.into());
            value
        }
        _ => last,
    };
    let candidates = match expected(&before, partial) {
        Expected::OneOf(candidates) => candidates,
        Expected::Value(id) if id == "kubeconfig" => return ":0\n".into(),
        Expected::Value(id) => look_up(&id, &before).await.unwrap_or_default().iter().map(|it| clean(it)).collect(),
    };
    candidates.iter().filter(|it| it.starts_with(partial)).map(|it| format!("{it}\n")).collect::<String>() + ":4\n"
}

#[derive(Debug, PartialEq)]
enum Expected {
    /// Each with any description after a tab.
    OneOf(Vec<String>),
    /// A value for the argument with this ID.
    Value(String),
}

fn expected(before: &[String], partial: &str) -> Expected {
    let mut root = Cli::command();
    root.build();
    let (mut command, mut open_flag, mut positionals) = (&root, None, 0);
    for word in before {
        if open_flag.take().is_some() {
            continue;
        } else if word.starts_with('-') {
            open_flag = flag(command, word).filter(|flag| flag.get_action().takes_values());
        } else if let Some(subcommand) = command.find_subcommand(word) {
            command = subcommand;
        } else {
            positionals += 1;
        }
    }
    let described = |word: String, help: Option<_>| help.map_or(word.clone(), |help| format!("{word}\t{help}"));
    if open_flag.is_none() && partial.starts_with('-') {
        let long = |flag: &Arg| Some(described(format!("--{}", flag.get_long()?), flag.get_help().cloned()));
        return Expected::OneOf(command.get_arguments().filter_map(long).collect());
    }
    let Some(argument) = open_flag.or_else(|| command.get_positionals().nth(positionals)) else {
        let name = |it: &Command| described(it.get_name().into(), it.get_about().cloned());
        return Expected::OneOf(command.get_subcommands().map(name).collect());
    };
    match &argument.get_possible_values()[..] {
        [] => Expected::Value(argument.get_id().to_string()),
        values => Expected::OneOf(values.iter().map(|value| value.get_name().into()).collect()),
    }
}

fn flag<'a>(command: &'a Command, word: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|flag| {
        flag.get_long().is_some_and(|long| word == format!("--{long}"))
            || flag.get_short().is_some_and(|short| word == format!("-{short}"))
    })
}

async fn look_up(id: &str, before: &[String]) -> Option<Vec<String>> {
    // A flag that still lacks its value would make the line unreadable.
    let finished = if id == "pod" { before } else { before.split_last()?.1 };
    let line = Cli::command().ignore_errors(true).no_binary_name(true).try_get_matches_from(finished).ok()?;
    let connection = Connection { request_timeout: LOOK_UP_TIMEOUT, ..Connection::from_arg_matches(&line).ok()? };
    if id == "context" {
        return Some(connection.read_kubeconfig().ok()?.contexts.into_iter().map(|it| it.name).collect());
    }
    let cluster = Cluster::connect(&connection).await.ok()?;
    let path = match id {
        "pod" => cluster.namespaced(CORE, "pods"),
        "namespace" | "node" => format!("{CORE}/{id}s"),
        "class" => format!("{DRA}/deviceclasses"),
        _ => return None,
    };
    cluster.names(&path, "").await.ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<String> {
        line.split(' ').map(String::from).collect()
    }

    #[tokio::test]
    async fn commands_flags_and_formats_complete() {
        assert!(answer(&words("do")).await.starts_with("doctor\tCheck the cluster"));
        assert!(answer(&words("-n doctor top --wa")).await.starts_with("--watch\t"));
        assert_eq!(answer(&words("top -A -o ")).await, "wide\njson\nyaml\n:4\n");
        assert_eq!(answer(&words("top --output=j")).await, "json\n:4\n");
        assert_eq!(answer(&words("explain web ")).await, ":4\n");
    }

    #[test]
    fn names_are_left_to_the_cluster() {
        assert_eq!(expected(&words("explain -n team"), ""), Expected::Value("pod".into()));
        assert_eq!(expected(&words("explain -n"), ""), Expected::Value("namespace".into()));
    }
}
