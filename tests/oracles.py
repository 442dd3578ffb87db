"""Multiscale problems solved slowly in NumPy's float64, sharing no code with the package."""

import itertools

import jax
import numpy as np
from numpy.testing import assert_allclose
from scipy import optimize, special


def random_log_probabilities(rng, size, zeros=0):
    logits = rng.normal(size=size)
    logits[rng.choice(size, zeros, replace=False)] = -np.inf
    return special.log_softmax(logits)


def random_covariance(rng, size):
    factor = rng.normal(size=(size, size))
    return factor @ factor.T / size + 0.3 * np.eye(size)


def dense(covariance):
    covariance = np.asarray(covariance, float)
    return np.diag(covariance) if covariance.ndim == 1 else covariance


def relative_error(found, expected):
    return np.linalg.norm(np.asarray(found, float) - expected) / np.linalg.norm(expected)


def assert_gradient_matches_differences(function, *arguments, gradient=None):
    """Along one random direction for each argument in turn, to second order in the step."""
    rng, step = np.random.default_rng(0), 1e-5
    gradient = gradient or jax.jit(jax.grad(function, range(len(arguments))))
    for index, slope in enumerate(gradient(*arguments)):
        direction = -rng.uniform(0.5, 1, np.shape(slope))

        def moved(steps, index=index, direction=direction):
            changed = arguments[index] + steps * step * direction
            return function(*arguments[:index], changed, *arguments[index + 1 :])

        # One-sided, towards lower values, so that it serves at the end of a range too.
        difference = (4 * moved(1) - 3 * moved(0) - moved(2)) / (2 * step)
        assert_allclose(np.sum(slope * direction), difference, rtol=1e-5, atol=1e-7)


def decimation_maps(shape):
    return [np.arange(np.prod(shape[:k])) // shape[k - 1] for k in range(len(shape), 1, -1)]


def selection_matrices(blocks):
    sizes = np.cumsum(blocks)[::-1]
    return [np.eye(coarse, fine) for fine, coarse in itertools.pairwise(sizes)]


def totals_to_temperatures(temperature, alphas):
    totals = temperature / np.cumprod([1, *(1 - np.asarray(alphas))])
    return np.diff(totals, prepend=0)


def discrete_marginals(p, maps):
    marginals = [np.ravel(p)]
    for cells in maps:
        marginals.append(np.bincount(np.ravel(cells), marginals[-1]))
    return marginals


def discrete_objective(p, energy, q, temperatures, maps):
    """The definition, on probabilities. Without q it is that of Algorithm 1."""
    p, ps = np.ravel(p), discrete_marginals(p, maps)
    qs = [np.ones_like(each) for each in ps] if q is None else discrete_marginals(q, maps)
    terms = [special.rel_entr(a, b).sum() for a, b in zip(ps, qs, strict=True)]
    return p[p > 0] @ np.ravel(energy)[p > 0] + np.dot(temperatures, terms)


def discrete_direct(energy, q, temperatures, maps):
    """Minimises the objective numerically, over the states that are possible."""
    possible = np.isfinite(np.ravel(energy)) & (True if q is None else np.ravel(q) > 0)

    def probabilities(logits):
        p = np.zeros(possible.size)
        p[possible] = special.softmax(logits)
        return p

    best = optimize.minimize(
        lambda logits: discrete_objective(probabilities(logits), energy, q, temperatures, maps),
        np.zeros(possible.sum()),
        jac="3-point",
        options={"gtol": 1e-10},
    )
    return probabilities(best.x), best.fun


def discrete_literal(energy, log_q, temperature, tilts, maps):
    """The paper's steps, in logarithms. A tilt of 0 is the limit from above."""

    def marginal(log_p, cells):
        return np.array([special.logsumexp(log_p[cells == c]) for c in range(cells.max() + 1)])

    def mixed(log_p, prior, tilt):
        possible = np.isfinite(log_p)
        logits = np.full(len(log_p), -np.inf)
        logits[possible] = tilt * log_p[possible] + (1 - tilt) * prior[possible]
        return special.log_softmax(logits)

    prior = np.zeros(np.size(energy)) if log_q is None else np.ravel(log_q)
    current, conditionals = special.log_softmax(prior - np.ravel(energy) / temperature), []
    for cells, tilt in zip(map(np.ravel, maps), tilts, strict=True):
        coarse = marginal(current, cells)
        conditionals.append((current - np.where(np.isfinite(coarse), coarse, 0)[cells], cells))
        prior = np.zeros(len(coarse)) if log_q is None else marginal(prior, cells)
        current = mixed(coarse, prior, tilt)
    for conditional, cells in reversed(conditionals):
        current = current[cells] + conditional
    return current


def gaussian_kl(mean, covariance, other_mean, other_covariance):
    ratio, shift = np.linalg.solve(other_covariance, covariance), mean - other_mean
    distance = shift @ np.linalg.solve(other_covariance, shift)
    return (np.trace(ratio) - len(mean) - np.linalg.slogdet(ratio)[1] + distance) / 2


def gaussian_objective(mean, covariance, hessian, linear, prior, temperatures, matrices):
    """The definition. `prior` is a pair of moments, or None for Algorithm 1."""
    value = (np.trace(hessian @ covariance) + mean @ hessian @ mean) / 2 - linear @ mean
    view = np.eye(len(mean))
    for temperature, matrix in zip(temperatures, [view, *matrices], strict=True):
        view = matrix @ view
        seen = (view @ mean, view @ covariance @ view.T)
        if prior is None:
            value -= temperature * np.linalg.slogdet(2 * np.pi * np.e * seen[1])[1] / 2
        else:
            value += temperature * gaussian_kl(*seen, view @ prior[0], view @ prior[1] @ view.T)
    return value


def gaussian_direct(hessian, linear, prior, temperatures, matrices):
    """Minimises the objective numerically, over all means and Cholesky factors."""
    size = len(linear)

    def moments(parameters):
        factor = np.diag(np.exp(parameters[size : 2 * size]))
        factor[np.tril_indices(size, -1)] = parameters[2 * size :]
        return parameters[:size], factor @ factor.T

    best = optimize.minimize(
        lambda x: gaussian_objective(*moments(x), hessian, linear, prior, temperatures, matrices),
        np.zeros(size * (size + 3) // 2),
        jac="3-point",
        options={"gtol": 1e-10},
    )
    return *moments(best.x), best.fun


def gaussian_literal(hessian, linear, prior, temperature, tilts, matrices):
    """The paper's steps on means and covariances: invert, marginalise, invert, mix."""

    def natural(moments):
        if moments is None:
            return 0, 0
        precision = np.linalg.inv(moments[1])
        return precision, precision @ moments[0]

    def moments(precision, shift):
        covariance = np.linalg.inv(precision)
        return covariance @ shift, covariance

    def marginal(moments, matrix):
        return moments and (matrix @ moments[0], matrix @ moments[1] @ matrix.T)

    precision, shift = natural(prior)
    stages = [moments(precision + hessian / temperature, shift + linear / temperature)]
    for matrix, tilt in zip(matrices, tilts, strict=True):
        prior = marginal(prior, matrix)
        pairs = zip(natural(marginal(stages[-1], matrix)), natural(prior), strict=True)
        stages.append(moments(*(tilt * own + (1 - tilt) * other for own, other in pairs)))
    mean, covariance = stages.pop()
    for matrix, (fine_mean, fine) in zip(matrices[::-1], stages[::-1], strict=True):
        gain = np.linalg.solve(matrix @ fine @ matrix.T, matrix @ fine).T
        mean = fine_mean + gain @ (mean - matrix @ fine_mean)
        covariance = fine - gain @ matrix @ fine + gain @ covariance @ gain.T
    return mean, covariance
