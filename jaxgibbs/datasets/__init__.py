"""Generated and real data as plain NumPy arrays, or from a loader. A split is a pair `(x, y)`."""

from jaxgibbs.datasets._files import read_splits
from jaxgibbs.datasets._idx import from_idx
from jaxgibbs.datasets._named import NAMES, load
from jaxgibbs.datasets._npz import from_npz
from jaxgibbs.datasets._split import NumberedSplit, Split
from jaxgibbs.datasets._stream import Stream, batches
from jaxgibbs.datasets._synthetic import synthetic
from jaxgibbs.datasets._table import TableSplit, from_table
from jaxgibbs.datasets._tfds import from_tfds

__all__ = [
    "NAMES",
    "NumberedSplit",
    "Split",
    "Stream",
    "TableSplit",
    "batches",
    "from_idx",
    "from_npz",
    "from_table",
    "from_tfds",
    "load",
    "read_splits",
    "synthetic",
]
