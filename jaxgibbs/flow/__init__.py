"""Train a network and measure its layers: one pure run, or a sweep over many seeds."""

from jaxgibbs.datasets._stream import BatchError
from jaxgibbs.flow._activations import measure_activations
from jaxgibbs.flow._against import against
from jaxgibbs.flow._collect import collect
from jaxgibbs.flow._compare import combine, compare
from jaxgibbs.flow._files import FORMAT_VERSION, load, save
from jaxgibbs.flow._gradients import gradient_statistics
from jaxgibbs.flow._measure import measure
from jaxgibbs.flow._measurement import Measurement
from jaxgibbs.flow._result import DivergenceWarning
from jaxgibbs.flow._run import History, run
from jaxgibbs.flow._steps import log_steps, steps_per_epoch
from jaxgibbs.flow._study import sweep
from jaxgibbs.flow._sweep._interrupt import Interrupted

__all__ = [
    "FORMAT_VERSION",
    "BatchError",
    "DivergenceWarning",
    "History",
    "Interrupted",
    "Measurement",
    "against",
    "collect",
    "combine",
    "compare",
    "gradient_statistics",
    "load",
    "log_steps",
    "measure",
    "measure_activations",
    "run",
    "save",
    "steps_per_epoch",
    "sweep",
]
