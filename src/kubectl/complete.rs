//! Completions. For `kubectl vram <TAB>`, kubectl runs this program under another name with the words typed so far.

use std::path::Path;
use std::time::Duration;

use clap::builder::StyledStr;
use clap::{Arg, Command, CommandFactory, FromArgMatches};

use crate::cli::Cli;
use crate::cluster::{CORE, Cluster, DRA};
use crate::connection::Connection;
use crate::terminal::clean;

const NAME_FOR_KUBECTL: &str = "kubectl_complete-vram";
const LOOK_UP_TIMEOUT: Duration = Duration::from_secs(2);
const OFFER_FILES: &str = ":0\n";
const OFFER_NO_FILES: &str = ":4\n";

/// The script for the program under its own name.
pub fn script(shell: clap_complete::Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "kubectl-vram", &mut script);
    String::from_utf8_lossy(&script).into()
}

pub fn words_from_kubectl() -> Option<Vec<String>> {
    let mut arguments = std::env::args_os();
    let program = arguments.next()?;
    if Path::new(&program).file_stem()? != NAME_FOR_KUBECTL {
        return None;
    }
    Some(arguments.map(|word| word.to_string_lossy().into()).collect())
}

/// A line for each way to finish the last word, and then a directive for the shell.
pub async fn answer(words: &[String]) -> String {
    let mut before = words.to_vec();
    let mut partial = before.pop().unwrap_or_default();
    // `--flag=value` counts as two words.
    if let Some((flag, value)) = partial.split_once('=')
        && flag.starts_with('-')
    {
        before.push(flag.into());
        partial = value.into();
    }
    let candidates = match expected(&before, &partial) {
        Expected::OneOf(candidates) => candidates,
        Expected::Value(id) if id == "kubeconfig" => return OFFER_FILES.into(),
        Expected::Value(id) => {
            let names = look_up(&id, &before).await.unwrap_or_default();
            names.iter().map(|name| clean(name)).collect()
        }
    };
    let mut answer = String::new();
    for candidate in candidates {
        if candidate.starts_with(&partial) {
            answer += &format!("{candidate}\n");
        }
    }
    answer + OFFER_NO_FILES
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
    let mut command = &root;
    let mut flag_without_value = None;
    let mut positionals = 0;
    for word in before {
        if flag_without_value.is_some() {
            // This word is its value.
            flag_without_value = None;
        } else if word.starts_with('-') {
            flag_without_value = find_flag(command, word).filter(|flag| flag.get_action().takes_values());
        } else if let Some(subcommand) = command.find_subcommand(word) {
            command = subcommand;
        } else {
            positionals += 1;
        }
    }

    if let Some(flag) = flag_without_value {
        return value_of(flag);
    }
    if partial.starts_with('-') {
        let mut flags = Vec::new();
        for flag in command.get_arguments() {
            let Some(long) = flag.get_long() else { continue };
            flags.push(described(&format!("--{long}"), flag.get_help()));
        }
        return Expected::OneOf(flags);
    }
    if let Some(positional) = command.get_positionals().nth(positionals) {
        return value_of(positional);
    }
    let subcommands = command.get_subcommands();
    Expected::OneOf(subcommands.map(|subcommand| described(subcommand.get_name(), subcommand.get_about())).collect())
}

fn value_of(argument: &Arg) -> Expected {
    match &argument.get_possible_values()[..] {
        [] => Expected::Value(argument.get_id().to_string()),
        values => Expected::OneOf(values.iter().map(|value| value.get_name().into()).collect()),
    }
}

fn described(word: &str, help: Option<&StyledStr>) -> String {
    match help {
        Some(help) => format!("{word}\t{help}"),
        None => word.into(),
    }
}

fn find_flag<'a>(command: &'a Command, word: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|flag| {
        flag.get_long().is_some_and(|long| word == format!("--{long}"))
            || flag.get_short().is_some_and(|short| word == format!("-{short}"))
    })
}

async fn look_up(id: &str, before: &[String]) -> Option<Vec<String>> {
    // The flag that still lacks its value is left out, since it would make the line unreadable.
    let finished = if id == "pod" { before } else { before.split_last()?.1 };
    let line = Cli::command().ignore_errors(true).no_binary_name(true).try_get_matches_from(finished).ok()?;
    let mut connection = Connection::from_arg_matches(&line).ok()?;
    connection.request_timeout = LOOK_UP_TIMEOUT;
    if id == "context" {
        let contexts = connection.read_kubeconfig().ok()?.contexts;
        return Some(contexts.into_iter().map(|context| context.name).collect());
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
