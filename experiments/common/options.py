"""The command line that every experiment has."""

import argparse
import dataclasses
from pathlib import Path
from typing import NamedTuple, TypeVar

from jaxgibbs import datasets

T = TypeVar("T")
_QUICK_EXAMPLES = 500


class Size(NamedTuple):
    seeds: int
    epochs: int


@dataclasses.dataclass(frozen=True)
class Options:
    scale: str
    seeds: int | None
    epochs: int | None
    output: Path
    mnist: Path | None
    fashion_mnist: Path | None
    uci: Path | None
    patterns: Path | None

    @property
    def resume(self) -> Path:
        """The folder of checkpoints, and of the marks that finished scripts leave."""
        return self.output / ".resume"

    def choose(self, paper: T, *, cpu: T | None = None, quick: T) -> T:
        return {"paper": paper, "cpu": paper if cpu is None else cpu, "quick": quick}[self.scale]

    def size(self, paper: tuple[int, int], cpu: tuple[int, int] | None = None) -> Size:
        """The seeds and epochs at the chosen scale, unless the command line gave its own."""
        seeds, epochs = self.choose(paper, cpu=cpu, quick=(4, 2))
        return Size(self.seeds or seeds, self.epochs or epochs)

    def load(self, name: str) -> tuple[datasets.Split, datasets.Split]:
        """A set of real images."""
        kept = slice(self.choose(None, quick=_QUICK_EXAMPLES))
        train, test = ((x[kept], y[kept]) for x, y in datasets.load(name, getattr(self, name)))
        return train, test


def parse(description: str | None) -> Options:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add(
        "--scale",
        choices=["paper", "cpu", "quick"],
        default="paper",
        help="paper needs a GPU, cpu made the manual's figures, and quick only tries the code",
    )
    add("--seeds", type=int, help="in place of the scale's")
    add("--epochs", type=int, help="in place of the scale's, where training counts epochs")
    add("--output", type=Path, help="by default experiments/output/SCALE")
    add("--mnist", type=Path, help="a folder of IDX files, in place of a download")
    add("--fashion-mnist", type=Path, help="likewise")
    add("--uci", type=Path, help="an archive of the regression sets, as uci.py describes")
    add("--patterns", type=Path, help="an archive of 12-bit patterns, as classic.py describes")
    given = parser.parse_args()
    if given.seeds is not None and given.seeds < 2:
        parser.error("--seeds must be at least 2, to give a spread")
    if given.epochs is not None and given.epochs < 1:
        parser.error("--epochs must be at least 1")
    given.output = given.output or Path(__file__).parents[1] / "output" / given.scale
    given.output.mkdir(parents=True, exist_ok=True)
    return Options(**vars(given))
