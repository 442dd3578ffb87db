"""`jaxgibbs plot`."""

import contextlib
import functools
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxgibbs import flow, plot
from jaxgibbs.cli import _output

_STILL, _MOVING = (".png", ".pdf", ".svg"), (".gif",)


def plot_command(
    file: Annotated[Path, typer.Argument(help="A result saved by jaxgibbs flow or flow.save.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="The figure: .png, .pdf or .svg, or .gif for the animation.",
            show_default="FILE as .png or .gif, numbered if that exists",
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
    depth: Annotated[
        str | None,
        typer.Option(help="Draw i_x, i_y, i_xbar or a diagnostic against depth, at the last step."),
    ] = None,
    animate: Annotated[
        bool, typer.Option("--animate", help="Animate the information plane, as a GIF.")
    ] = False,
    join_layers: Annotated[
        bool, typer.Option("--join-layers", help="Join the layers at each epoch, on the plane.")
    ] = False,
    label: Annotated[
        list[str] | None,
        typer.Option(help="NAME=TEXT. Renames a layer, a split, an estimator or a grid's label."),
    ] = None,
    color: Annotated[
        list[str] | None,
        typer.Option(help="NAME=COLOR. Colours a layer, a split or a grid's label."),
    ] = None,
    overwrite: _output.Overwrite = False,
) -> None:
    """Draw a saved result."""
    with _output.short_errors():
        animate = animate or (output is not None and output.suffix.lower() in _MOVING)
        if compare + animate + (depth is not None) > 1:
            raise ValueError("Choose one of --compare, --depth and --animate, which a GIF implies.")
        if depth is not None and join_layers:
            raise ValueError("--depth draws no plane. Leave out --join-layers.")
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
        options: dict[str, Any] = {
            "split": split,
            "hue": _output.hue(result),
            "labels": _by_name(result, "--label", label or []),
            "colors": _by_name(result, "--color", color or []),
        }
        if not compare:
            options["estimator"] = estimator
        if depth is None:
            options["join_layers"] = join_layers
        draw: Any = plot.estimator_comparison if compare else plot.overview
        if animate:
            draw = plot.plane_animation
        elif depth is not None:
            draw = functools.partial(plot.depth_curves, name=depth)
        output = _destination(file, output, _MOVING if animate else _STILL, overwrite=overwrite)
        _output.save_figure(lambda: draw(result, **options), output)
        typer.echo(f"Figure: {output}")


def _destination(
    file: Path, output: Path | None, suffixes: tuple[str, ...], *, overwrite: bool
) -> Path:
    if output is None:
        output = file.with_suffix(suffixes[0])
        output = output if overwrite else _output.free_name(output)
    output = output.expanduser()
    if output.suffix.lower() not in suffixes and not output.is_dir():
        if output.suffix.lower() in _STILL:
            raise ValueError(f"--animate writes a GIF, but --output is {output}. End it with .gif.")
        output = Path(f"{output}{suffixes[0]}")
    _output.require_writable(output, overwrite=overwrite)
    return output


def _by_name(result: Any, option: str, texts: list[str]) -> dict[Any, str]:
    """Reads NAME=VALUE, where the name of a grid's label may stand for a number."""
    axes = _output.own_axes(result)
    named = [axis for axis in ("layer", "split", "estimator", *axes) if axis in result.coords]
    labels = [label for axis in named for label in result[axis].values.ravel().tolist()]
    known, values = {str(name): name for name in (*labels, *axes)}, {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not equals or name not in known:
            raise ValueError(
                f"{option} must be one of {list(known)}, = and a value, but is {text!r}."
            )
        values[known[name]] = value
    return values


def _selected(result: Any, text: str) -> Any:
    axis, _, label = text.partition("=")
    if axis not in (axes := _output.own_axes(result)):
        raise ValueError(f"--select must name one of the axes {axes}, but is {text!r}.")
    labels = result[axis].values.tolist()
    with contextlib.suppress(ValueError):
        return result.isel({axis: labels.index(type(labels[0])(label))})
    raise ValueError(f"The axis {axis!r} has no label {label!r}; it has {labels}.")
