//! `top` as a table with bars.

use vramshare_api::Mib;

use super::report::{GpuReport, HolderReport, TopReport};
use crate::quotas;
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
    let mut rows = Vec::new();
    if !report.gpus.is_empty() {
        rows.push(header(is_wide));
    }
    for gpu in &report.gpus {
        rows.push(gpu_row(gpu, is_wide));
        for remark in &gpu.remarks {
            rows.extend(remark_rows(remark));
        }
        for holder in &gpu.holders {
            let name = holder_name(holder, gpu, report.namespace.is_none(), is_wide);
            rows.push(holder_row(&name, holder, gpu, is_wide));
            if let Some(problem) = &holder.problem {
                rows.extend(remark_rows(&format!("claim {}: {problem}", holder.claim)));
            }
        }
    }
    if !rows.is_empty() && !report.quotas.is_empty() {
        rows.push(Vec::new());
    }
    rows.extend(report.quotas.iter().map(|budget| vec![Cell::new(PLAIN, &quotas::describe(budget))]));
    if !rows.is_empty() && !report.notes.is_empty() {
        rows.push(Vec::new());
    }
    for note in &report.notes {
        for line in text::wrap(note, WIDTH) {
            rows.push(vec![Cell::new(DIM, &line)]);
        }
    }
    let number_columns = if is_wide { 2..8 } else { 2..6 };
    table::render(&rows, number_columns)
}

fn header(is_wide: bool) -> Vec<Cell> {
    let legend = Cell::new(GREEN, "█").and(DIM, " used ").and(CYAN, "▒").and(DIM, " reserved · free");
    let mut row = vec![Cell::new(PLAIN, "GPU / POD"), legend];
    row.extend(plain_cells(["USED", "REQUEST", "LIMIT", "FREE"]));
    if is_wide {
        row.extend(plain_cells(["CEILING", "SHARES", "MODE", "PRODUCT / CLAIM"]));
    }
    row
}

fn gpu_row(gpu: &GpuReport, is_wide: bool) -> Vec<Cell> {
    let name = if is_wide {
        format!("{} {}", gpu.node, gpu.uuid)
    } else {
        format!("{} {:.SHORT_UUID$}", shorten(&gpu.node, NAME_WIDTH - SHORT_UUID - 1), gpu.uuid)
    };
    let bar = match (gpu.reserved, gpu.size) {
        (Some(reserved), Some(size)) => bar(gpu.used, reserved, size, "·"),
        _ => Cell::default(),
    };
    let mut row = vec![Cell::new(BOLD, &name), bar];
    for figure in [gpu.used, gpu.reserved, gpu.size, gpu.free] {
        row.push(Cell::new(BOLD, &amount(figure, UNKNOWN)));
    }
    if is_wide {
        let shares = match (gpu.shares, gpu.max_shares) {
            (Some(taken), Some(all)) => format!("{taken}/{all}"),
            _ => UNKNOWN.into(),
        };
        let mode = gpu.mode.map_or(UNKNOWN.into(), |mode| mode.to_string());
        row.extend(plain_cells(["", &shares, &mode, gpu.product.as_deref().unwrap_or(UNKNOWN)]));
    }
    row
}

/// A narrow table names the container only where its pod has several on this GPU.
fn holder_name(holder: &HolderReport, gpu: &GpuReport, with_namespace: bool, is_wide: bool) -> String {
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
    if is_wide { name } else { shorten(&name, NAME_WIDTH - 2) }
}

fn holder_row(name: &str, holder: &HolderReport, gpu: &GpuReport, is_wide: bool) -> Vec<Cell> {
    let bar = match (holder.request, gpu.size) {
        (Some(request), Some(size)) => bar(holder.used, request, size, ""),
        _ => Cell::default(),
    };
    let is_borrowing = matches!((holder.used, holder.request), (Some(used), Some(request)) if used > request);
    let mut row = vec![
        Cell::new(PLAIN, &format!("  {name}")),
        bar,
        Cell::new(if is_borrowing { YELLOW } else { PLAIN }, &amount(holder.used, UNKNOWN)),
        Cell::new(PLAIN, &amount(holder.request, if holder.whole_gpu { "whole" } else { UNKNOWN })),
        Cell::new(PLAIN, &amount(holder.limit, if holder.problem.is_some() { UNKNOWN } else { "none" })),
    ];
    if is_wide {
        row.extend(plain_cells(["", &amount(holder.ceiling, UNKNOWN), "", "", &holder.claim]));
    }
    row
}

fn remark_rows(remark: &str) -> Vec<Vec<Cell>> {
    const MARKER: &str = "  ! ";
    let lines = text::wrap(remark, WIDTH - MARKER.len());
    lines.iter().map(|line| vec![Cell::new(YELLOW, &format!("{MARKER}{line}"))]).collect()
}

fn plain_cells<const N: usize>(texts: [&str; N]) -> [Cell; N] {
    texts.map(|text| Cell::new(PLAIN, text))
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
    let Some(amount) = amount else { return otherwise.into() };
    let whole_gib = amount.0 / 1024;
    let tenths = amount.0 % 1024 * 10 / 1024;
    if whole_gib == 0 {
        amount.to_string()
    } else if whole_gib >= 100 || tenths == 0 {
        format!("{whole_gib}Gi")
    } else {
        format!("{whole_gib}.{tenths}Gi")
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
