import functools
from collections import OrderedDict

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import weight_space
from jaxgibbs import networks, posterior
from support import KEY, TRAIN

X = TRAIN[0] / 3
Y = X @ np.float32([1, -2, 0.5, 1]) + np.sin(np.arange(50, dtype=np.float32))
# Linear in both scales, so the best mean-field Gaussian has a closed form.
NET = networks.Network(
    None,
    lambda v, x: OrderedDict(logits=x[:, :2] @ v["params"]["a"] + x[:, 2:] @ v["params"]["b"]),
)
START = {"params": {"a": np.ones(2, np.float32), "b": np.ones(2, np.float32)}}
PRIOR_MEAN = {"params": {"a": np.float32([0.5, 0]), "b": np.float32([0, -1])}}
EPOCHS, VARIANCES, TEMPERATURE = 10_000, np.array([0.5, 2.0]), 2.0
ADAM = optax.adam(optax.cosine_decay_schedule(0.003, 4 * EPOCHS))


@functools.cache
def trained(alpha):
    return posterior.variational(
        KEY,
        NET,
        START,
        (X, Y),
        optimizer=ADAM,
        epochs=EPOCHS,
        batch_size=16,
        likelihood="gaussian",
        groups=["a", "b"],
        prior_mean=PRIOR_MEAN,
        prior_variance=VARIANCES,
        temperature=TEMPERATURE,
        alpha=alpha,
    )


@pytest.mark.parametrize("alpha", [0.0, 0.75, 1.0])
def test_it_finds_the_best_mean_field_gaussian(alpha):
    post, prior_variances = trained(alpha), np.repeat(VARIANCES, 2)
    prior_mean, hessian = weight_space.flat(PRIOR_MEAN, post.groups), X.T @ X
    reach = np.repeat([1 - alpha, 1], 2) * prior_variances / TEMPERATURE
    shift = np.linalg.solve(
        np.eye(4) + reach[:, None] * hessian, reach * ((Y - X @ prior_mean) @ X)
    )
    ratios = 1 / (1 + reach * np.diag(hessian))
    terms = (ratios - 1 - np.log(ratios) + shift**2 / prior_variances) / 2

    prediction = posterior.predict(post, np.eye(4, dtype=np.float32))
    assert_allclose(prediction.mean[:, 0], prior_mean + shift, atol=0.03)
    assert_allclose(prediction.variance[:, 0], ratios * prior_variances, rtol=0.06)
    # At alpha 1 the second is exactly 0, which the reference misses by its own rounding.
    expected = [terms.sum(), terms[:2].sum()]
    assert_allclose(posterior.kl_by_scale(post), expected, rtol=0.05, atol=1e-20)


def test_sampling_a_linear_network_agrees_with_linearising_it():
    post, draws = trained(0.75), 10_001
    exact, drawn = (
        posterior.predict(post, X),
        posterior.predict_by_sampling(KEY, post, X, draws=draws),
    )
    assert (abs(drawn.mean - exact.mean) < 4 * np.sqrt(exact.variance / draws)).all()
    assert_allclose(drawn.variance, exact.variance, rtol=4 * np.sqrt(2 / draws))


def test_along_the_axes_of_the_inputs_it_finds_a_regressions_exact_posterior(tmp_path):
    x = X @ np.float32(np.tril(np.ones((4, 4)))) + 1
    net, rows = networks.mlp((1,)), np.float64(np.column_stack([x, np.ones(len(x))]))
    options = {"optimizer": ADAM, "epochs": 4 * EPOCHS, "batch_size": None}
    post = posterior.variational(
        KEY, net, net.init(KEY, x), (x, Y), **options, likelihood="gaussian", structure="kronecker"
    )
    posterior.save(post, tmp_path / "post.npz")
    post = posterior.load(tmp_path / "post.npz", net)

    covariance = np.linalg.inv(rows.T @ rows + np.eye(5))
    mean, exact = covariance @ rows.T @ Y, rows @ covariance @ rows.T
    kl = (np.trace(covariance) + mean @ mean - 5 - np.linalg.slogdet(covariance)[1]) / 2
    assert_allclose(posterior.predict(post, x).mean[:, 0], rows @ mean, atol=0.03)
    found = posterior.joint_covariance(post, x)[:, 0, :, 0]
    assert_allclose(found, exact, atol=0.03 * exact.max())
    assert_allclose(posterior.kl_by_scale(post)[0], kl, rtol=0.02)


def test_a_layer_without_a_bias_may_read_only_zeros():
    x = np.float32(X * (np.arange(50) > 0)[:, None])
    options = {"epochs": 2, "batch_size": None, "likelihood": "gaussian", "groups": ["a", "b"]}
    post = posterior.variational(KEY, NET, START, (x, Y), optimizer=ADAM, **options)
    assert np.isfinite(posterior.kl_by_scale(post)).all()


def test_what_it_cannot_do():
    with pytest.raises(ValueError, match="no evidence"):
        posterior.log_evidence(trained(0.0))
    with pytest.raises(ValueError, match="bounds a classifier's error"):
        posterior.certify(KEY, trained(0.0), (X, Y))
    options = {"epochs": 50, "batch_size": None, "likelihood": "gaussian", "groups": ["a", "b"]}
    with pytest.raises(ValueError, match="Training diverged"):
        posterior.variational(KEY, NET, START, (X, Y), optimizer=optax.sgd(1e3), **options)
    for wrong, message in [
        ({"objective": "bound"}, "needs the categorical likelihood"),
        ({"objective": "elbo"}, 'objective must be "likelihood" or "bound"'),
        ({"structure": "dense"}, 'structure must be "diagonal" or "kronecker"'),
    ]:
        with pytest.raises(ValueError, match=message):
            posterior.variational(KEY, NET, START, (X, Y), optimizer=ADAM, **options, **wrong)
