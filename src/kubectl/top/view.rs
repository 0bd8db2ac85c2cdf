//! `top` as a table with bars.

use vramshare_api::Mib;

use super::report::{GpuReport, HolderReport, TopReport};
use crate::table::{self, Cell};
use crate::terminal::{BOLD, CYAN, DIM, GREEN, PLAIN, WIDTH, YELLOW};
use crate::text::{self, shorten};

const BAR_WIDTH: u64 = 24;
/// What the other columns leave of a line.
const NAME_WIDTH: usize = 40;
/// As in `GPU-1a2b3c4d`.
const SHORT_UUID: usize = 12;
const UNKNOWN: &str = "-";

pub fn render(report: &TopReport, is_wide: bool) -> String {
    let mut rows = Vec::from_iter((!report.gpus.is_empty()).then(|| header(is_wide)));
    for gpu in &report.gpus {
        rows.push(gpu_row(gpu, is_wide));
        gpu.remarks.iter().for_each(|text| rows.extend(remark(text)));
        for holder in &gpu.holders {
            rows.push(holder_row(holder, gpu, report.namespace.is_none(), is_wide));
            holder.problem.iter().for_each(|text| rows.extend(remark(&format!("claim {}: {text}", holder.claim))));
        }
    }
    if !rows.is_empty() && !report.notes.is_empty() {
        rows.push(Vec::new());
    }
    let notes = report.notes.iter().flat_map(|note| text::wrap(note, WIDTH));
    rows.extend(notes.map(|line| vec![Cell::new(DIM, &line)]));
    table::render(&rows, 2..if is_wide { 8 } else { 6 })
}

fn header(is_wide: bool) -> Vec<Cell> {
    let legend = Cell::new(GREEN, "█").and(DIM, " used ").and(CYAN, "▒").and(DIM, " reserved · free");
    let wide = ["CEILING", "SHARES", "MODE", "PRODUCT / CLAIM"].into_iter().filter(|_| is_wide);
    let titles = ["USED", "REQUEST", "LIMIT", "FREE"].into_iter().chain(wide).map(|title| Cell::new(PLAIN, title));
    [Cell::new(PLAIN, "GPU / POD"), legend].into_iter().chain(titles).collect()
}

fn gpu_row(gpu: &GpuReport, is_wide: bool) -> Vec<Cell> {
    let name = match is_wide {
        true => format!("{} {}", gpu.node, gpu.uuid),
        false => format!("{} {:.SHORT_UUID$}", shorten(&gpu.node, NAME_WIDTH - SHORT_UUID - 1), gpu.uuid),
    };
    let bar = gpu.size.zip(gpu.reserved).map(|(size, reserved)| bar(gpu.used, reserved, size, "·"));
    let mut row = vec![Cell::new(BOLD, &name), bar.unwrap_or_default()];
    row.extend([gpu.used, gpu.reserved, gpu.size, gpu.free].map(|it| Cell::new(BOLD, &amount(it, UNKNOWN))));
    if is_wide {
        let shares = gpu.shares.zip(gpu.max_shares).map(|(taken, all)| format!("{taken}/{all}"));
        let texts = [Some(String::new()), shares, gpu.mode.map(|mode| mode.to_string()), gpu.product.clone()];
        row.extend(texts.map(|text| Cell::new(PLAIN, text.as_deref().unwrap_or(UNKNOWN))));
    }
    row
}

fn holder_row(holder: &HolderReport, gpu: &GpuReport, with_namespace: bool, is_wide: bool) -> Vec<Cell> {
    let namespace = if with_namespace { format!("{}/", holder.namespace) } else { String::new() };
    let mut name = match &holder.pods[..] {
        [] => format!("{namespace}{} (no pod)", holder.claim),
        [pod] => format!("{namespace}{pod}"),
        [pod, others @ ..] => format!("{namespace}{pod} +{}", others.len()),
    };
    let is_same_pod = |other: &&HolderReport| other.pods == holder.pods && other.namespace == holder.namespace;
    if let Some(container) = &holder.container
        && (is_wide || gpu.holders.iter().filter(is_same_pod).count() > 1)
    {
        name = format!("{name} ({container})");
    }
    let name = if is_wide { name } else { shorten(&name, NAME_WIDTH - 2) };
    let bar = gpu.size.zip(holder.request).map(|(size, request)| bar(holder.used, request, size, ""));
    let is_borrowing = holder.used.zip(holder.request).is_some_and(|(used, request)| used > request);
    let mut row = vec![
        Cell::new(PLAIN, &format!("  {name}")),
        bar.unwrap_or_default(),
        Cell::new(if is_borrowing { YELLOW } else { PLAIN }, &amount(holder.used, UNKNOWN)),
        Cell::new(PLAIN, &amount(holder.request, if holder.whole_gpu { "whole" } else { UNKNOWN })),
        Cell::new(PLAIN, &amount(holder.limit, if holder.problem.is_some() { UNKNOWN } else { "none" })),
    ];
    if is_wide {
        row.extend(["", &amount(holder.ceiling, UNKNOWN), "", "", &holder.claim].map(|text| Cell::new(PLAIN, text)));
    }
    row
}

fn remark(text: &str) -> impl Iterator<Item = Vec<Cell>> {
    text::wrap(text, WIDTH - 4).into_iter().map(|line| vec![Cell::new(YELLOW, &format!("  ! {line}"))])
}

/// Any amount above zero fills at least one cell.
fn bar(used: Option<Mib>, reserved: Mib, size: Mib, free: &str) -> Cell {
    let cells = |amount: Mib| (amount.min(size).0 * BAR_WIDTH).div_ceil(size.0.max(1)) as usize;
    let used = cells(used.unwrap_or_default());
    let reserved = cells(reserved).max(used);
    Cell::new(GREEN, &"█".repeat(used))
        .and(CYAN, &"▒".repeat(reserved - used))
        .and(DIM, &free.repeat(BAR_WIDTH as usize - reserved))
}

/// In at most six characters for any real GPU. It rounds down, so that what is shown as free can be asked for.
fn amount(amount: Option<Mib>, otherwise: &str) -> String {
    let Some(amount @ Mib(mib)) = amount else { return otherwise.into() };
    match (mib / 1024, mib % 1024 * 10 / 1024) {
        (0, _) => amount.to_string(),
        (whole @ 100.., _) | (whole, 0) => format!("{whole}Gi"),
        (whole, tenths) => format!("{whole}.{tenths}Gi"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::claims::tests::allocated;
    use crate::gpus::tests::h100;
    use crate::gpus::{ClusterGpus, PublishedGpu};

    fn plain(text: impl ToString) -> String {
        anstream::adapter::strip_str(&text.to_string()).to_string()
    }

    #[test]
    fn a_bar_keeps_its_width() {
        let bar = |used, reserved, size| plain(bar(Some(Mib(used)), Mib(reserved), Mib(size), "·"));
        assert_eq!(bar(6, 12, 24), "██████▒▒▒▒▒▒············");
        assert_eq!(bar(1, 0, 80_000), "█·······················");
        assert_eq!(bar(u64::MAX, 99, 24), "█".repeat(24));
        assert_eq!(bar(1, 1, 0), "·".repeat(24));
    }

    #[test]
    fn amounts_round_down() {
        let texts = [0, 1023, 1536, 81_079, 81_920, 143_771].map(|mib| amount(Some(Mib(mib)), ""));
        assert_eq!(texts, ["0", "1023Mi", "1.5Gi", "79.1Gi", "80Gi", "140Gi"]);
    }

    #[test]
    fn long_names_and_errors_fit_the_line() {
        let long = "x".repeat(200);
        let claims =
            vec![allocated(&long, &long, "1023Mi", r#""limit": "81079Mi""#), allocated("a", "b", "1Gi", r#""x": 1"#)];
        let gpu = PublishedGpu { name: format!("gpu-{long}"), size: Some(Mib(81_079)), ..h100(&long, 1) };
        let mut report =
            TopReport::new(&ClusterGpus { gpus: Ok(vec![gpu]), claims: Ok(claims), has_all_claims: true }, None, None);
        report.gpus[0].used = Some(Mib(1023));
        let text = plain(render(&report, false));
        assert!(text.contains("unknown field") && text.contains("no longer published"), "{text}");
        assert!(text.lines().all(|line| line.chars().count() <= WIDTH), "{text}");
    }

    #[test]
    fn totals_are_not_guessed_from_one_namespace() {
        let claims = Ok(vec![allocated("team", "web", "8Gi", r#""limit": "8Gi""#)]);
        let cluster_gpus = ClusterGpus { gpus: Ok(vec![h100("node-0", 8)]), claims, has_all_claims: false };
        let text = plain(render(&TopReport::new(&cluster_gpus, Some("team"), None), false));
        let gpu: Vec<&str> = text.lines().nth(1).unwrap().split_whitespace().collect();
        assert_eq!(gpu, ["node-0", "GPU-0", "-", "-", "80Gi", "-"]);
        assert!(text.contains("GPU totals are left out"), "{text}");
    }
}
