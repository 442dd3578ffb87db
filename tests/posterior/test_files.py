"""Saved posteriors and curvatures: whole when they come back, and refused when they cannot be."""

import functools
import json
import zipfile
from collections import OrderedDict
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import weight_space
from jaxgibbs import datasets, networks, posterior
from jaxgibbs.posterior import _files
from support import KEY, NET, TEST, TRAIN

FIXTURES = Path(__file__).parents[1] / "fixtures" / "posterior-1"
STRUCTURES = ["dense", "kernel", "kronecker", "diagonal"]
X, Y = TRAIN


@functools.cache
def curvature(structure):
    return posterior.gauss_newton(NET, NET.init(KEY, X), TRAIN, structure=structure)


def through_file(fitted, folder, net=NET, **options):
    posterior.save(fitted, folder / "saved.npz", overwrite=True)
    return posterior.load(folder / "saved.npz", net, **options)


def assert_same(first, second):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    jax.tree.map(assert_array_equal, first, second)


@pytest.mark.parametrize("structure", STRUCTURES)
def test_everything_comes_back(structure, tmp_path):
    post = posterior.laplace(curvature(structure), prior_mean=NET.init(KEY, X), alpha=0.5)
    for fitted in (curvature(structure), post, posterior.plain(curvature(structure))):
        assert_same(through_file(fitted, tmp_path), fitted)


@pytest.mark.parametrize("structure", STRUCTURES)
def test_files_of_format_1_open_and_give_the_literal_algorithm(structure):
    """A 2-2-1 tanh network's regression, with noise 0.5, prior variance 2 and alpha 0.5."""
    net = networks.mlp((2, 1), activation=jax.nn.tanh)
    saved, post = (
        posterior.load(FIXTURES / f"{structure}-{kind}.npz", net) for kind in ("curvature", "gibbs")
    )
    again = posterior.gibbs(saved, prior_variance=2.0, alpha=0.5)
    variables, (x, y) = posterior.plain(saved).mean, saved.expansion.data
    energy = weight_space.expanded(net, variables, (x, y), post.groups, noise_variance=0.5)
    truth = weight_space.solved(energy, move=True, prior_variance=2.0, alpha=0.5)
    assert_allclose(weight_space.flat(post.mean, post.groups), truth.mean, atol=2e-3)
    assert_allclose(posterior.log_evidence(post), posterior.log_evidence(again), rtol=1e-4)
    assert_allclose(*(posterior.predict(each, x).variance for each in (post, again)), rtol=1e-3)


@pytest.mark.slow
def test_a_curvature_of_a_stream_asks_for_it_again(tmp_path):
    stream = datasets.batches([TRAIN])
    fitted = posterior.gauss_newton(NET, NET.init(KEY, X), stream)
    bare = through_file(fitted, tmp_path)
    assert_same(posterior.laplace(bare), posterior.laplace(fitted))
    with pytest.raises(ValueError, match=r"posterior.load\(path, net, train=...\)"):
        posterior.gibbs(bare)
    assert_same(through_file(fitted, tmp_path, train=stream), fitted)
    with pytest.raises(ValueError, match="not the stream"):
        through_file(fitted, tmp_path, train=datasets.batches([TEST]))


def test_the_order_of_an_ordered_dict_and_the_names_of_columns_are_kept(tmp_path):
    def apply(variables, x):
        return OrderedDict(logits=x @ variables["params"]["w"] + variables["params"]["b"][None])

    net, table = networks.Network(None, apply), pd.DataFrame(X, columns=pd.array([7, 1, 5, 3]))
    variables = {"params": OrderedDict(w=X[:4, :3], b=X[0, :3])}
    fitted = posterior.gauss_newton(net, variables, (table, Y), groups=[("w", "b")])
    assert_same(through_file(fitted, tmp_path, net), fitted)


class Boxed(nn.Module):
    @nn.compact
    def __call__(self, inputs):
        start = nn.with_partitioning(nn.initializers.normal(1), ("a", "b"))
        return nn.Dense(3, kernel_init=start)(inputs["x"] + nn.Embed(3, 4)(inputs["token"]))


class Modern(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.Sequential(
            nnx.Linear(4, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        )

    def __call__(self, x):
        return self.layers(x)


@pytest.mark.newest
@pytest.mark.parametrize(
    ("make", "x"),
    [
        (lambda: networks.from_linen(Boxed()), {"x": X, "token": Y}),
        (lambda: networks.from_nnx(Modern), X),
    ],
    ids=["boxes and a dict", "nnx"],
)
@pytest.mark.slow
def test_a_network_made_anew_takes_the_file(make, x, tmp_path):
    net = make()
    post = posterior.plain(
        posterior.gauss_newton(net, net.init(KEY, x), (x, Y), structure="diagonal")
    )
    assert_same(
        *(posterior.predict(each, x) for each in (through_file(post, tmp_path, make()), post))
    )


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (networks.mlp((7, 5, 3), activation=jax.nn.relu), "it gives other outputs"),
        (networks.mlp((7, 5), activation=jax.nn.tanh), r"shape \(5,\), and not \(3,\)"),
        (networks.mlp((7, 5, 3, 3), activation=jax.nn.tanh), "fails with the saved weights"),
        (networks.mlp((8, 5, 3), activation=jax.nn.tanh), "not the network"),
    ],
)
def test_another_network_is_refused(net, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        through_file(curvature("diagonal"), tmp_path, net)


def test_no_damage_goes_unseen(tmp_path):
    post, path = posterior.laplace(curvature("diagonal")), tmp_path / "saved.npz"
    posterior.save(post, path)
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    for length in (0, 10, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="is damaged"):
            posterior.load(path, NET)
    for place in rng.integers(len(whole), size=200):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        try:
            _, arrays = _files._read(path)
        except ValueError as error:
            assert "is damaged" in str(error)  # noqa: PT017
        else:  # the archive's own dates and flags hold nothing of ours
            path.write_bytes(whole)
            assert_same(arrays, _files._read(path)[1])


def test_changed_newer_and_foreign_files_are_refused(tmp_path):
    path = tmp_path / "saved.npz"
    posterior.save(curvature("diagonal"), path)
    assert all(name.endswith(".npy") for name in zipfile.ZipFile(path).namelist())
    with jax.enable_x64(), pytest.raises(ValueError, match="computed in float32"):
        posterior.load(path, NET)
    arrays = dict(np.load(path))
    newer = json.dumps({"format_version": _files.FORMAT_VERSION + 1}).encode()
    for changed, message in [
        (arrays | {"array_3": arrays["array_3"] + 1}, "checksum does not match"),
        (arrays | {"jaxgibbs_posterior": np.frombuffer(newer, np.uint8)}, "Upgrade jaxgibbs"),
        (arrays | {"array_3": np.array([print], object)}, "is damaged"),
        ({"x": TEST[0]}, "is no saved posterior"),
    ]:
        np.savez(path, **changed)
        with pytest.raises(ValueError, match=message):
            posterior.load(path, NET)


def test_nothing_is_overwritten_unasked(tmp_path):
    (path := tmp_path / "taken").write_text("mine")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        posterior.save(curvature("diagonal"), path)
    with pytest.raises(TypeError, match=r"save the \.posterior"):
        posterior.save((curvature("diagonal"),), path, overwrite=True)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["mine"]
