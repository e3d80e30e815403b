"""Redraws the chart and the tables of docs/benchmarks.md from the kept results."""

from __future__ import annotations

import csv
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from families import TUNED, UNTUNED
from matplotlib.figure import Figure
from random_chains import BLOCKS
from user_blocks import USER_BLOCKS

HERE = Path(__file__).parent
DOCS = HERE.parents[1] / "docs"
CHARTED = {
    "sdcnet_s-128": "SdcNet-S",
    "sdcnet_l-128": "SdcNet-L",
    "sdcnet_is-32": "SdcNet-IS",
    "dpdnet-128": "DPDNet",
    "psdnet50-128": "PSDNet50",
    "torchvision:mobilenet_v2": "MobileNetV2",
    "torchvision:mobilenet_v3_large": "MobileNetV3",
    "torchvision:efficientnet_b0": "EfficientNet-B0",
}
Row = dict[str, str]


def markdown(header: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    rows = [header, ["---", *["--:"] * (len(header) - 1)], *lines]
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in rows)


def comparison(rows: Sequence[Row]) -> str:
    header = ["case", "ours, ms", "peer, ms", "faster by", "FMA floor, ms", "peer"]
    lines = [
        [
            f"`{r['case']}`",
            r["ours_ms"],
            r["peer_ms"],
            f"**{r['speedup']}x**",
            r["floor_ms"],
            r["peer"],
        ]
        for r in rows
    ]
    if rows[0]["ours_mb"]:
        header += ["ours, MB", "peer, MB"]
        lines = [
            [*line, row["ours_mb"], row["peer_mb"]] for line, row in zip(lines, rows, strict=True)
        ]
    return markdown(header, lines)


def summary(rows: Sequence[Row], groups: dict[str, Callable[[str], bool]]) -> str:
    lines = []
    for name, belongs in groups.items():
        members = [row for row in rows if belongs(row["case"])]
        ratios = [float(row["speedup"]) for row in members]
        over_floor = statistics.geometric_mean(
            float(r["ours_ms"]) / float(r["floor_ms"]) for r in members
        )
        native = sum(int(row["native"]) > 0 for row in members)
        mean = f"**{statistics.geometric_mean(ratios):.2f}x**"
        lines.append(
            [
                name,
                len(ratios),
                native,
                mean,
                f"{min(ratios):.2f}x",
                f"{max(ratios):.2f}x",
                f"{over_floor:.1f}x",
            ]
        )
    return markdown(
        ["", "cases", "native", "geometric mean", "worst", "best", "time over FMA floor"], lines
    )


def having(*words: str) -> Callable[[str], bool]:
    return lambda case: not words or not set(words).isdisjoint(re.split("[ -]", case))


def families(rows: Sequence[Row]) -> str:
    found = {row["case"]: row for row in rows if row["suite"].startswith("families")}

    def line(name: str) -> list[str]:
        row = found[name]
        share = 3 * int(row["fused_macs"]) / int(row["fmas"])
        frozen = (f"{found[f'{name}-{batch}']['speedup']}x" for batch in (1, 32))
        memory = f"{int(row['peer_mb']) / int(row['ours_mb']):.1f}x" if row["ours_mb"] else ""
        fused = f"{share:.0%} in {row['native']}"
        return [f"`{name}`", fused, row["ours_ms"], f"**{row['speedup']}x**", memory, *frozen]

    mean = statistics.geometric_mean(float(found[name]["speedup"]) for name in UNTUNED)
    between = ["**Nothing was tuned on these**", "", "", f"**{mean:.2f}x** on average", "", "", ""]
    header = ["model", "fused, in chains", "training step, ms", "faster by", "less memory by"]
    header += ["frozen, batch 1", "frozen, batch 32"]
    return markdown(header, [*map(line, TUNED), between, *map(line, UNTUNED)])


def table(suite: str, rows: Sequence[Row]) -> str:
    if suite == "families":
        return families(rows)
    rows = [row for row in rows if row["suite"] == suite]
    if suite == "ops":
        kinds = {kind: having(kind) for kind in ("successive", "multiplier", "reorder")}
        return summary(rows, {"all": having(), **kinds})
    if suite == "random":
        parts = "function", "layer", "training", "inference", "fp32", "bf16"
        return summary(
            rows,
            {
                "all": having(),
                "our blocks": having(*BLOCKS),
                "users' blocks": having(*USER_BLOCKS),
                **{part: having(part) for part in parts},
            },
        )
    return comparison(rows)


def chart(rows: Sequence[Row]) -> Figure:
    found = {row["case"]: row for row in rows if row["suite"] in ("training", "drop_in")}
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    panels = ("ms", "Training step on 2 cores, ms"), ("mb", "Growth of peak memory, MB")
    for axes, (unit, title) in zip(figure.subplots(1, 2, sharey=True), panels, strict=True):
        peer, ours = (
            [float(found[case][f"{side}_{unit}"]) for case in CHARTED] for side in ("peer", "ours")
        )
        places = range(len(CHARTED))
        axes.barh(
            [y - 0.2 for y in places],
            peer,
            0.4,
            color="#b4b8bf",
            label="eager PyTorch",
        )
        bars = axes.barh([y + 0.2 for y in places], ours, 0.4, color="#1f6feb", label="sdc-kernels")
        axes.bar_label(
            bars, [f"{a / b:.1f}x" for a, b in zip(peer, ours, strict=True)], padding=3, fontsize=8
        )
        axes.set(
            title=title, yticks=places, yticklabels=CHARTED.values(), ylim=(len(places) - 0.4, -0.6)
        )
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    return figure


def main() -> None:
    with (HERE / "results.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    if len(processors := {row["processor"] for row in rows}) > 1:
        raise SystemExit(f"the page names one processor, but the results come from {processors}")
    chart(rows).savefig(DOCS / "speed.png", dpi=110)
    page = DOCS / "benchmarks.md"
    marked = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    page.write_text(
        marked.sub(lambda match: match[1] + table(match[2], rows) + match[3], page.read_text())
    )


if __name__ == "__main__":
    main()
