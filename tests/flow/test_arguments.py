import jax
import numpy as np
import optax
import pytest

from jaxgibbs import flow
from support import ADAM, KEY, NET, TRAIN, small_sweep

X, Y = TRAIN


def spoiled(value):
    x = X.astype(np.result_type(value))
    x[7, 1] = value
    return x, Y


FAULTS = [
    ({"train": (X, Y[:-1])}, ValueError, "50 rows and 49 labels"),
    ({"train": (X[:0], Y[:0])}, ValueError, "no examples"),
    ({"train": spoiled(np.nan)}, ValueError, "train inputs hold NaN in example 7"),
    ({"train": spoiled(-np.inf)}, ValueError, "-inf.* in example 7"),
    ({"train": spoiled(1e300)}, ValueError, "beyond float32"),
    ({"train": spoiled(2**40)}, ValueError, "beyond int32"),
    ({"train": (X, Y + 1)}, ValueError, "do not fit the output layer of width 3.* label 3"),
    ({"train": (X, Y - 1)}, ValueError, "label -1"),
    ({"train": (X, Y.astype(str))}, TypeError, "Renumber"),
    ({"train": X}, TypeError, "pair"),
    ({"splits": {"held": spoiled(np.nan)}}, ValueError, "held inputs hold NaN"),
    ({"splits": {"held": (X, Y + 1)}}, ValueError, "held labels do not fit"),
    ({"splits": {"held": (X[:, :2], Y)}}, ValueError, r"held input has shape \(2,\)"),
    ({"splits": [TRAIN]}, TypeError, "splits must be a dict"),
    ({"estimators": {}}, TypeError, "estimators must be a dict"),
    ({"estimators": {"gibbs": "gibbs"}}, TypeError, "must be a function"),
    ({"key": 0}, TypeError, "one JAX key"),
    ({"key": jax.random.key(0, impl="rbg")}, ValueError, "threefry2x32"),
    ({"train": (np.ma.masked_less(X, 0), Y)}, ValueError, "masked values"),
    ({"train": (X, 2 * Y)}, ValueError, "Make room for 5 classes"),
    ({"net": NET._replace(train=lambda k, v, x: (NET.apply(v, x), v))}, TypeError, "net.train"),
    ({"net": object()}, TypeError, "networks.Network"),
    ({"net": NET._replace(apply=lambda v, x: dict(NET.apply(v, x)))}, TypeError, "OrderedDict"),
    ({"net": NET._replace(init=lambda k, x: NET.init(k, x)["params"])}, TypeError, '"params"'),
    ({"optimizer": optax.adam}, TypeError, r"optax.adam\(1e-3\)"),
    ({"epochs": -1}, ValueError, "epochs must be at least 0"),
    ({"epochs": 10**9}, ValueError, "the most is"),
    ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
    ({"batch_size": 1.5}, TypeError, "batch_size must be a Python integer"),
    ({"measure_at": [9]}, ValueError, "holds 9.* from 0 to 8"),
    ({"measure_at": [0.5]}, ValueError, "holds 0.5"),
    ({"measure_at": []}, ValueError, "one or more"),
    ({"measure_at": 4}, ValueError, "one or more"),
]


@pytest.mark.parametrize("call", [flow.run, flow.sweep])
@pytest.mark.parametrize(("change", "error", "message"), FAULTS)
def test_faults_are_named(call, change, error, message):
    arguments = {"key": KEY, "net": NET, "train": TRAIN, "optimizer": ADAM}
    with pytest.raises(error, match=message):
        call(**arguments | {"epochs": 2, "batch_size": 16} | change)


def test_faults_of_a_sweep_alone_are_named():
    with pytest.raises(ValueError, match="seeds must be at least 1"):
        small_sweep(seeds=0)
    with pytest.raises(ValueError, match="group_size must be at least 1"):
        small_sweep(group_size=0)
    with pytest.raises(TypeError, match="notes must hold"):
        small_sweep(notes={"optimizer": object()})
