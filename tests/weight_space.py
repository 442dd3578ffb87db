"""Posteriors from whole Jacobians and the literal algorithm, in NumPy's float64."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from scipy import linalg, special, stats

from oracles import gaussian_kl, gaussian_literal, selection_matrices


class Expanded(NamedTuple):
    weights: np.ndarray
    sizes: list
    loss: float
    gradient: np.ndarray
    hessian: np.ndarray
    loss_after: Callable | None  # a linearised classifier's own, after a step


class Truth(NamedTuple):
    mean: np.ndarray
    covariance: np.ndarray
    kl_by_scale: np.ndarray
    log_evidence: float


def pick(params, path):
    for name in path.split("/"):
        params = params[name] if name in params else params[int(name)]
    return np.asarray(params, float)


def flat(variables, groups, leading=()):
    leaves = [pick(variables["params"], path) for group in groups for path in group]
    return np.concatenate([leaf.reshape(*leading, -1) for leaf in leaves], axis=-1)


def linearized(net, variables, x, groups):
    """The outputs, and their Jacobian of shape (examples, outputs, weights)."""

    def outputs(params):
        logits = net.apply({**variables, "params": params}, x)["logits"]
        return (logits.reshape(len(logits), -1),) * 2

    with jax.default_matmul_precision("highest"):
        jacobian, at_weights = jax.jit(jax.jacobian(outputs, has_aux=True))(variables["params"])
    return np.asarray(at_weights, float), flat({"params": jacobian}, groups, at_weights.shape)


def expanded(net, variables, data, groups, noise_variance=None):
    (x, y), weights = data, flat(variables, groups)
    outputs, jacobian = linearized(net, variables, x, groups)
    identity = np.eye(outputs.shape[1])
    if noise_variance is None:
        p = special.softmax(outputs, axis=1)
        loss = -special.log_softmax(outputs, axis=1)[np.arange(len(y)), y].sum()
        slopes, curvatures = p - identity[y], p[:, :, None] * (identity - p[:, None, :])
    else:
        y = np.reshape(y, outputs.shape)
        loss = -stats.norm.logpdf(y, outputs, np.sqrt(noise_variance)).sum()
        slopes = (outputs - y) / noise_variance
        curvatures = np.tile(identity / noise_variance, (len(y), 1, 1))
    rows = jacobian.reshape(-1, len(weights))
    hessian = rows.T @ (curvatures @ jacobian).reshape(rows.shape)
    sizes = [flat(variables, [group]).size for group in groups]

    def loss_after(step):
        return -special.log_softmax(outputs + jacobian @ step, axis=1)[np.arange(len(y)), y].sum()

    own_loss = loss_after if noise_variance is None else None
    return Expanded(weights, sizes, loss, slopes.ravel() @ rows, hessian, own_loss)


def by_blocks(energy):
    ends = np.cumsum([0, *energy.sizes])
    blocks = [energy.hessian[a:b, a:b] for a, b in itertools.pairwise(ends)]
    return energy._replace(hessian=linalg.block_diag(*blocks))


def solved(
    energy,
    *,
    move,
    approximate=None,
    prior_mean=0.0,
    prior_variance=1.0,
    temperature=1.0,
    alpha=0.0,
):
    """The evidence is minus the objective, term by term from its definition.

    An `approximate` Hessian gives the covariance, but not the mean.
    """
    weights, sizes, loss, gradient, hessian, loss_after = energy
    depth = len(sizes)
    prior = (
        np.broadcast_to(prior_mean, len(weights)),
        np.diag(np.repeat(np.broadcast_to(prior_variance, depth), sizes)),
    )
    tilts = 1 - np.broadcast_to(alpha, depth - 1)
    linear, matrices = hessian @ weights - gradient, selection_matrices(sizes)
    mean, _ = gaussian_literal(hessian, linear, prior, temperature, tilts, matrices)
    mean, of_spread = mean if move else weights, hessian if approximate is None else approximate
    _, covariance = gaussian_literal(of_spread, linear, prior, temperature, tilts, matrices)
    kls = np.array(
        [
            gaussian_kl(mean[:n], covariance[:n, :n], prior[0][:n], prior[1][:n, :n])
            for n in np.cumsum(sizes)[::-1]
        ]
    )
    step = mean - weights
    at_mean = loss_after(step) if loss_after else loss + step @ (gradient + hessian @ step / 2)
    objective = at_mean + np.sum(of_spread * covariance) / 2
    total, before = temperature, 0
    for kl, tilt in zip(kls, [*tilts, 1], strict=True):
        if np.isfinite(total):
            objective += (total - before) * kl
        elif kl > 1e-9:
            objective = np.inf
        before, total = total, total / tilt if tilt else np.inf
    return Truth(mean, covariance, kls, -objective / temperature)


def predicted(truth, energy, outputs, jacobian):
    mean = outputs + jacobian @ (truth.mean - energy.weights)
    return mean, ((jacobian @ truth.covariance) * jacobian).sum(axis=-1)
