"""What the commands leave behind: short errors, and files that replace nothing unasked."""

import contextlib
import itertools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import rich.console
import typer

from jaxgibbs import plot

Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace files that exist.")]
_DATA_SUFFIXES = (".npz", ".csv", ".tsv", ".txt")


@contextlib.contextmanager
def short_errors() -> Iterator[None]:
    """The library's errors name their cause, so a traceback would add nothing."""
    try:
        yield
    except (ValueError, TypeError, OSError, MemoryError, ImportError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None


def stem(output: str | None, command: str, data: str) -> Path:
    """The path of what a command writes, less its suffix."""
    path = Path(output or ".").expanduser()
    if path.is_dir() or str(output).endswith("/"):
        source = Path(data).resolve()
        return path / f"{command}-{source.stem if source.suffix in _DATA_SUFFIXES else source.name}"
    # Only our own suffixes are dropped, so that a name like lr0.01 stays whole.
    return path.with_suffix("") if path.suffix in (".nc", ".png") else path


def require_writable(path: Path, *, overwrite: bool) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give --output a file name.")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists. Choose another --output, or pass --overwrite.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=path.parent) as trial:
            trial.write(b"\0")
    except OSError as error:
        raise OSError(
            f"Cannot write in {path.parent.absolute()}: {error.strerror}. Choose another --output."
        ) from None


def free_name(path: Path) -> Path:
    """`path`, or a numbered name beside it if something is there."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(name for name in itertools.chain([path], numbered) if not name.exists())


def write_figure(result: Any, path: Path, *, compare: bool) -> None:
    draw = plot.estimator_comparison if compare else plot.overview
    save_figure(lambda: draw(result, hue=hue(result)), path)


def hue(result: Any) -> str | None:
    """The colours go to the result's own axis, such as a grid's, if it has one."""
    return next(iter(own_axes(result)), None)


def own_axes(result: Any) -> list[str]:
    dims = result.i_x.dims if "i_x" in result else ()
    return [axis for axis in dims if axis not in ("seed", "step", "split", "layer", "estimator")]


def save_figure(draw: Callable[[], Any], path: Path) -> None:
    """`draw` returns a figure, or for a GIF an animation."""
    import matplotlib.pyplot as plt

    # No window is ever shown, and a stale DISPLAY must not cost the figure.
    plt.switch_backend("agg")
    drawn = draw()
    try:
        if path.suffix.lower() == ".gif":
            drawn.save(path, writer="pillow")
        else:
            drawn.savefig(path)
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror or error}.") from None
    finally:
        plt.close()


def console() -> rich.console.Console:
    console = rich.console.Console(highlight=False, markup=False, emoji=False)
    # A narrow terminal should wrap the lines, not cut the numbers.
    console.width = max(console.width, 120)
    return console
