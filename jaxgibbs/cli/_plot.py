"""`jaxgibbs plot`."""

import contextlib
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxgibbs import flow
from jaxgibbs.cli import _output


def plot_command(
    file: Annotated[Path, typer.Argument(help="A result saved by jaxgibbs flow or flow.save.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="The figure: .png, .pdf or .svg.",
            show_default="FILE as .png, numbered if that exists",
        ),
    ] = None,
    split: Annotated[str | None, typer.Option(show_default="the first")] = None,
    estimator: Annotated[str | None, typer.Option(show_default="the first")] = None,
    select: Annotated[
        list[str] | None,
        typer.Option(help="AXIS=LABEL. Draws one label of a grid's axis, where there are several."),
    ] = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Draw all estimators side by side.")
    ] = False,
    overwrite: _output.Overwrite = False,
) -> None:
    """Draw a saved result."""
    with _output.short_errors():
        if compare and estimator is not None:
            raise ValueError("--compare draws every estimator. Leave out --estimator.")
        file = file.expanduser()
        result = flow.load(file)
        for text in select or []:
            result = _selected(result, text)
        if len(axes := _output.own_axes(result)) > 1:
            raise ValueError(
                f"The result has the axes {axes}, but a figure has colours for one. Choose from "
                f"the others, as in --select {axes[-1]}={result[axes[-1]].values[0]}."
            )
        if output is None:
            output = file.with_suffix(".png")
            output = output if overwrite else _output.free_name(output)
        output = output.expanduser()
        if output.suffix.lower() not in (".png", ".pdf", ".svg") and not output.is_dir():
            output = Path(f"{output}.png")
        _output.require_writable(output, overwrite=overwrite)
        _output.write_figure(result, output, compare=compare, split=split, estimator=estimator)
        typer.echo(f"Figure: {output}")


def _selected(result: Any, text: str) -> Any:
    axis, _, label = text.partition("=")
    if axis not in (axes := _output.own_axes(result)):
        raise ValueError(f"--select must name one of the axes {axes}, but is {text!r}.")
    labels = result[axis].values.tolist()
    with contextlib.suppress(ValueError):
        return result.isel({axis: labels.index(type(labels[0])(label))})
    raise ValueError(f"The axis {axis!r} has no label {label!r}; it has {labels}.")
