"""Networks as pure functions that return every layer: the papers' two, and your own."""

from jaxgibbs.networks._architectures import mlp, residual
from jaxgibbs.networks._equinox import from_equinox
from jaxgibbs.networks._linen import from_linen
from jaxgibbs.networks._network import Layers, Network, Variables
from jaxgibbs.networks._nnx import from_nnx
from jaxgibbs.networks._nnx_copy import nnx_variables

__all__ = [
    "Layers",
    "Network",
    "Variables",
    "from_equinox",
    "from_linen",
    "from_nnx",
    "mlp",
    "nnx_variables",
    "residual",
]
