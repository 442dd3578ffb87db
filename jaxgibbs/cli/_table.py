"""A result's last step as text."""

from typing import Any

import rich.box
import rich.console
import rich.table


def print_summary(result: Any) -> None:
    console = rich.console.Console(highlight=False, markup=False)
    last = result.isel(step=-1, estimator=0, seed=~result.diverged.values)
    if diverged := result.seed.values[result.diverged.values].tolist():
        console.print(
            f"{len(diverged)} of {result.seed.size} seeds diverged and are left out: {diverged}",
            soft_wrap=True,
        )
    if last.seed.size == 0:
        return
    table = rich.table.Table("split", "layer", box=rich.box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("units", "I(X;F)", "I(Y;F)", "I(Xbar;F)"):
        table.add_column(heading, justify="right")
    scores = []
    for split in last.split.values:
        of_split = last.sel(split=split)
        for layer in last.layer.values:
            row = of_split.sel(layer=layer)
            values = map(_mean_and_spread, (row.i_x, row.i_y, row.i_xbar))
            table.add_row(split, layer, str(row.width.item()), *values)
        loss, accuracy = _mean_and_spread(of_split.loss), _mean_and_spread(of_split.accuracy)
        scores.append(f"{split}: loss {loss} nats, accuracy {accuracy}")
    over = (
        f"mean (standard deviation) of {last.seed.size} seeds" if last.seed.size > 1 else "1 seed"
    )
    console.print(f"Bits after epoch {last.epoch.item():g}: {over}", table, *scores, sep="\n")


def _mean_and_spread(by_seed: Any) -> str:
    values = by_seed.values.astype(float)
    return f"{values.mean():.3f}" + (f" ({values.std(ddof=1):.3f})" if values.size > 1 else "")
