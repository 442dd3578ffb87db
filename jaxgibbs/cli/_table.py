"""A result's last step as text."""

from typing import Any

import rich.box
import rich.table

from jaxgibbs import flow
from jaxgibbs.cli import _output

# A mean this close to its ceiling is marked.
_SHARE_OF_CEILING = 0.99
_CEILINGS = {
    "i_x": "i_x_ceiling",
    "i_y": "i_y_ceiling",
    "i_y_shuffled": "i_y_ceiling",
    "probe_i_y": "h_y",
}


def print_summary(result: Any) -> None:
    console = _output.console()
    if "learning_rate" not in result.dims:
        _print_cell(console, result)
        return
    for rate in result.learning_rate.values:
        console.print(f"\nLearning rate {rate:g}")
        _print_cell(console, result.sel(learning_rate=rate))
    _print_differences(console, result)


def _print_differences(console: Any, result: Any) -> None:
    accuracy = result.accuracy.isel(step=-1).where(~result.diverged)
    # A rate whose seeds all diverged would leave nothing to compare with.
    reference = result.learning_rate.values[(~result.diverged).any("seed").values.argmax()]
    found = flow.compare(accuracy, "learning_rate", reference=reference)
    console.print(f"\nAccuracy less that at learning rate {reference:g}, paired by seed")
    headings = "split", "learning rate", "difference", "95% interval", "pairs"
    table = rich.table.Table(*headings, box=rich.box.SIMPLE_HEAD, pad_edge=False)
    for split in found.split.values:
        for rate in (each for each in found.learning_rate.values if each != reference):
            row = {n: v.item() for n, v in found.sel(split=split, learning_rate=rate).items()}
            difference = f"{row['difference']:+.4f}" if row["pairs"] else ""
            interval = f"{row['low']:+.4f} to {row['high']:+.4f}" if row["pairs"] > 1 else ""
            table.add_row(split, f"{rate:g}", difference, interval, str(row["pairs"]))
    console.print(table)


def _print_cell(console: Any, result: Any) -> None:
    last = result.isel(step=-1, seed=~result.diverged.values)
    if diverged := result.seed.values[result.diverged.values].tolist():
        console.print(
            f"{len(diverged)} of {result.seed.size} seeds diverged and are left out: {diverged}",
            soft_wrap=True,
        )
    if stuck := result.seed.values[result.never_learned.values].tolist():
        console.print(
            f"{len(stuck)} of {result.seed.size} seeds never learned, and are included: {stuck}",
            soft_wrap=True,
        )
    if last.seed.size == 0:
        return
    over = (
        f"mean (standard deviation) of {last.seed.size} seeds" if last.seed.size > 1 else "1 seed"
    )
    console.print(f"Bits after epoch {last.epoch.item():g}: {over}")
    marked = False
    for estimator in last.estimator.values:
        table, any_mark = _table(last.sel(estimator=estimator))
        marked |= any_mark
        console.print(table)
    if marked:
        console.print("* Within 1% of its ceiling, so it could not have been much higher.")
    for split in last.split.values:
        loss, accuracy = (_cell(last[name].sel(split=split)) for name in ("loss", "accuracy"))
        h_y = last.h_y.sel(split=split).item()
        console.print(f"{split}: loss {loss} nats, accuracy {accuracy}, H(Y) {h_y:.3f} bits")


def _table(result: Any) -> tuple[rich.table.Table, bool]:
    """One estimator's values, and whether any sits at its ceiling."""
    columns = {"i_x": "I(X;F)", "i_y": "I(Y;F)", "i_xbar": "I(Xbar;F)"}
    if "i_y_shuffled" in result:
        columns["i_y_shuffled"] = "shuffled I(Y;F)"
    own = {"spread": "spread", "probe_i_y": "probe I(Y;T)"}
    columns |= {name: heading for name, heading in own.items() if name in result}
    table = rich.table.Table("split", "layer", box=rich.box.SIMPLE_HEAD, pad_edge=False)
    table.title, table.title_justify = result.estimator.item(), "left"
    table.add_column("units", justify="right")
    for heading in columns.values():
        table.add_column(heading)
    marked = False
    for split in result.split.values:
        for layer in result.layer.values:
            row = result.sel(split=split, layer=layer)
            cells = [_cell(row[name]) + "*" * _at_ceiling(row, name) for name in columns]
            marked |= any(cell.endswith("*") for cell in cells)
            table.add_row(split, layer, str(row.width.item()), *cells)
    return table, marked


def _at_ceiling(row: Any, name: str) -> bool:
    return name in _CEILINGS and bool(
        row[name].values.mean() >= _SHARE_OF_CEILING * row[_CEILINGS[name]]
    )


def _cell(by_seed: Any) -> str:
    values = by_seed.values.astype(float)
    return f"{values.mean():.3f}" + (f" ({values.std(ddof=1):.3f})" if values.size > 1 else "")
