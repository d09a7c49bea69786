"""The ranks of one job as text."""

from collections.abc import Sequence

from keras_gpuwatch import summary
from keras_gpuwatch.present import text
from keras_gpuwatch.present.columns import aligned, cell
from keras_gpuwatch.records import Finding, Run


def heading(runs: Sequence[Run]) -> str:
    environment, hosts = runs[0].environment, len({run.environment.host for run in runs})
    ranks = f"{len(runs)} of {environment.world_size} ranks on {hosts} host{'s' * (hosts > 1)}"
    return f"{text.software(environment)}, {ranks}."


def verdict(findings: Sequence[Finding]) -> str:
    """Never "healthy": a rank's step includes its wait for the others."""
    codes = dict.fromkeys(finding.code for finding in findings if finding.severity == "warning")
    if codes:
        return f"Found: {', '.join(codes)}."
    return "No straggler found. A slow device or network would be hidden in every rank's step time."


def rows(runs: Sequence[Run]) -> list[list[str]]:
    table = [["Rank", "Host", "Batches", "Step (ms)", "Input wait", "Callbacks", "GPU busy", "Findings"]]
    for run in runs:
        totals = run.totals
        wait = summary.share_pct(totals.wait, totals.training) if run.wait_measured else None
        table.append(
            [
                str(run.environment.rank),
                run.environment.host[:64],
                f"{totals.batches:,}",
                cell(summary.step_ms(totals), "{:,.2f}"),
                cell(wait, "{:.0f}%"),
                cell(summary.share_pct(sum(totals.callbacks.values()), totals.wall), "{:.0f}%"),
                cell(summary.over_gpus(totals, "util_pct"), "{:.0f}%"),
                ", ".join(finding.code for finding in run.findings),
            ]
        )
    return table


def summarise(runs: Sequence[Run], findings: Sequence[Finding], notes: Sequence[str]) -> str:
    table = aligned(rows(runs), left=(1, 7))
    return text.plain("\n".join([heading(runs), *table, *notes, verdict(findings), *map(str, findings)]))
