import functools
from collections import OrderedDict

import jax
import numpy as np
import optax
import pandas as pd
import pytest

from jaxgibbs import flow, information, networks
from support import ADAM, KEY, NET, SMALL, TEST, TRAIN, small_sweep

X, Y = TRAIN


def spoiled(value):
    x = X.astype(np.result_type(value))
    x[7, 1] = value
    return x, Y


def estimator(function, **options):
    return {"estimators": {"mine": functools.partial(function, **options)}}


def with_layer(function):
    return NET._replace(apply=lambda v, x: OrderedDict(odd=function(x), **NET.apply(v, x)))


FAULTS = [
    ({"train": (X, Y[:-1])}, ValueError, "50 rows and 49 labels"),
    ({"train": (X[:0], Y[:0])}, ValueError, "no examples"),
    ({"train": spoiled(np.nan)}, ValueError, "train inputs hold NaN in example 7"),
    ({"train": spoiled(-np.inf)}, ValueError, "-inf.* in example 7"),
    ({"train": spoiled(1e300)}, ValueError, "beyond float32"),
    ({"train": spoiled(2**40)}, ValueError, "beyond int32"),
    ({"train": (X, Y + 1)}, ValueError, "do not fit the output layer of width 3.* label 3"),
    ({"train": (X, Y - 1)}, ValueError, "label -1"),
    ({"splits": {"held": (X, Y.astype(str))}}, TypeError, "Only some of the splits"),
    ({"train": X}, TypeError, "pair"),
    ({"splits": {"held": spoiled(np.nan)}}, ValueError, "held inputs hold NaN"),
    ({"splits": {"held": (X, Y + 1)}}, ValueError, "held labels do not fit"),
    ({"splits": {"held": (X[:, :2], Y)}}, ValueError, r"held input has shape \(2,\)"),
    ({"splits": [TRAIN]}, TypeError, "splits must be a dict"),
    ({"estimators": {}}, TypeError, "estimators must be a dict"),
    ({"estimators": {"gibbs": "gibbs"}}, TypeError, "must be a function"),
    (
        {"layers": ["hidden_9"]},
        ValueError,
        r"no layer 'hidden_9'.*'hidden_1', 'hidden_2', 'logits'",
    ),
    ({"layers": []}, ValueError, "layers is empty"),
    ({"net": with_layer(lambda x: x.T)}, ValueError, "'odd' has shape.* layers="),
    ({"loss": "mse"}, TypeError, "loss must be a function"),
    ({"loss": lambda logits, y: logits.T}, TypeError, "each example's loss, or their mean"),
    ({"penalty": lambda v, layers, y: layers["logits"]}, TypeError, "one number"),
    ({"baseline": 10}, TypeError, "baseline must be True"),
    (estimator(information.binned, width=0), ValueError, "width must be positive"),
    (estimator(information.kde, variance=-1), ValueError, "variance must be positive"),
    (estimator(information.noisy_channel, variance=np.nan), ValueError, "variance must be"),
    ({"probes": {"loss": lambda v, layers, y: 0}}, ValueError, "'loss' cannot name"),
    ({"probes": {"all": lambda v, layers, y: "text"}}, TypeError, "'all' must return a number"),
    ({"diagnostics": [information.correlations]}, TypeError, "diagnostics must be a dict"),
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


def test_an_estimator_too_large_for_memory_is_refused_before_training():
    data = np.zeros((10**6, 1), np.float32), np.zeros(10**6, np.int32)
    options = {"optimizer": ADAM, "epochs": 1, "batch_size": 16}
    one_block = estimator(information.matrix_renyi, block_size=10**6)
    with pytest.raises(MemoryError, match="Lower block_size"):
        flow.sweep(KEY, NET, data, **options, **one_block)
    with pytest.raises(MemoryError, match="Choose fewer layers"):
        flow.sweep(KEY, networks.mlp((10**6, 2)), data, **options, **estimator(information.kde))


def test_a_frame_with_its_columns_in_another_order_gives_the_same_result(result):
    train, test = ((pd.DataFrame(x, columns=list("abcd")), y) for x, y in (TRAIN, TEST))
    splits = {"train": train, "test": (test[0][list("dcab")], test[1])}
    options = SMALL | {"splits": splits, "seeds": 5, "group_size": 2, "progress": False}
    assert flow.sweep(KEY, NET, train, **options).equals(result)
