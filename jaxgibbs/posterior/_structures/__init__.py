"""The four ways to hold a curvature. `_protocol` says what each must do."""

from jaxgibbs.posterior._structures._dense import Dense
from jaxgibbs.posterior._structures._diagonal import Diagonal
from jaxgibbs.posterior._structures._kernel import Kernel
from jaxgibbs.posterior._structures._kronecker import Kronecker
from jaxgibbs.posterior._structures._protocol import Structure

# From the most faithful to the least.
STRUCTURES: dict[str, type[Structure]] = {
    "dense": Dense,
    "kernel": Kernel,
    "kronecker": Kronecker,
    "diagonal": Diagonal,
}
