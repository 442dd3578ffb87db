"""Results as Markdown. As a script, it rewrites docs/performance.md from benchmarks/results."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parents[1] / "docs" / "performance.md"


def tables(found: dict[str, Any]) -> str:
    machine, rows = found["machine"], found["rows"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    parts = [
        f"{machine['device']}, with {machine['cores']} CPU cores. Measured rates: "
        f"{figure(machine['operations_per_second'] / 1e12)} TFLOP/s in float32, and "
        f"{figure(machine['bytes_per_second'] / 1e9)} GB/s read.\nVersions: {versions}.",
        table(
            "row | work | first call | steady | peak (GB) | floor | best peer | its time / ours",
            (summary(name, row, machine) for name, row in rows.items()),
        ),
        table(
            "row | other way | steady | its time / ours | answers differ by",
            (
                comparison(name, label, other, row["seconds"])
                for name, row in rows.items()
                for label, other in row["others"].items()
            ),
        ),
    ]
    return "\n\n".join(parts)


def summary(name: str, row: dict[str, Any], machine: dict[str, Any]) -> list[str]:
    floor = max(
        row["operations"] / machine["operations_per_second"],
        row["traffic"] / machine["bytes_per_second"],
    )
    peers = [other["seconds"] for other in row["others"].values() if other["peer"]]
    return [
        f"`{name}`",
        row["work"],
        f"{row['compile_seconds'] + row['seconds']:.1f} s",
        f"**{duration(row['seconds'])}**",
        f"{row['peak_bytes'] / 1e9:.2f}",
        duration(floor),
        duration(min(peers)) if peers else "none",
        f"{min(peers) / row['seconds']:.2f}" if peers else "",
    ]


def comparison(name: str, label: str, other: dict[str, Any], ours: float) -> list[str]:
    scaled = "" if other["share"] == 1 else f", scaled up from 1/{1 / other['share']:,.0f}"
    return [
        f"`{name}`",
        (label if other["peer"] else f"*{label}*") + scaled,
        duration(other["seconds"]),
        f"{other['seconds'] / ours:.2f}",
        "" if other["difference"] is None else f"{other['difference']:.0e}",
    ]


def profile(name: str, kernels: dict[str, Any]) -> str:
    busy = kernels["busy"]
    rows = (
        [f"`{kernel[:48]}`", f"{calls:,}", duration(seconds), f"{seconds / busy:.0%}"]
        for kernel, calls, seconds in kernels["longest"]
    )
    whole = ["all", f"{kernels['calls']:,}", duration(busy), "100%"]
    return table(f"kernels of `{name}` | calls | time | share", [*rows, whole])


def table(header: str, rows: Iterable[list[str]]) -> str:
    columns = header.split(" | ")
    return "\n".join(
        f"| {' | '.join(cells)} |" for cells in [columns, ["---"] * len(columns), *rows]
    )


def duration(seconds: float) -> str:
    return f"{figure(seconds)} s" if seconds >= 1 else f"{figure(1e3 * seconds)} ms"


def figure(number: float) -> str:
    return f"{float(f'{number:.3g}'):,g}"


def page() -> str:
    """Fills each `<!-- FILE -->` with its tables."""

    def fill(marked: re.Match[str]) -> str:
        found = json.loads((RESULTS / marked[2]).read_text())
        return f"{marked[1]}\n\n{tables(found)}\n\n<!-- end -->"

    marks = r"(<!-- (\S+\.json) -->).*?<!-- end -->"
    return re.sub(marks, fill, PAGE.read_text(), flags=re.DOTALL)


if __name__ == "__main__":
    PAGE.write_text(page())
