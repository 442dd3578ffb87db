"""`jaxgibbs plot`."""

from pathlib import Path
from typing import Annotated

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
        if output is None:
            output = file.with_suffix(".png")
            output = output if overwrite else _output.free_name(output)
        output = output.expanduser()
        if output.suffix.lower() not in (".png", ".pdf", ".svg") and not output.is_dir():
            output = Path(f"{output}.png")
        _output.require_writable(output, overwrite=overwrite)
        _output.write_figure(result, output, compare=compare, split=split, estimator=estimator)
        typer.echo(f"Figure: {output}")
