import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import oracles
from jaxgibbs import discrete, gaussian, multiscale, networks
from oracles import dense, selection_matrices

pytestmark = pytest.mark.usefixtures("strict_dtypes", "float64")

RNG = np.random.default_rng(0)
BLOCKS = (1, 2, 2)
JACOBIAN, TARGET = RNG.normal(size=(7, 5)), RNG.normal(size=7)
HESSIAN, LINEAR = JACOBIAN.T @ JACOBIAN, JACOBIAN.T @ TARGET
MEAN, COVARIANCE = RNG.normal(size=5), oracles.random_covariance(RNG, 5)
MATRICES = {
    "decimation": selection_matrices(BLOCKS),
    "linear": [RNG.normal(size=(3, 5)), RNG.normal(size=(1, 3))],
}
ENERGIES = {
    "dense": gaussian.Quadratic(HESSIAN, LINEAR),
    "diagonal": gaussian.Quadratic(np.diag(HESSIAN), LINEAR),
    "squares": gaussian.LeastSquares(JACOBIAN, TARGET, -TARGET @ TARGET / 2),
}
PRIORS = {"none": None, "diagonal": (MEAN, np.diag(COVARIANCE)), "dense": (MEAN, COVARIANCE)}


def scales_of(kind):
    return (
        gaussian.decimation(BLOCKS) if kind == "decimation" else gaussian.coarsening(MATRICES[kind])
    )


def solve(energy, prior, temperatures, scales, **options):
    if prior is None:
        return multiscale.max_entropy(energy, temperatures, scales, **options)
    prior = gaussian.from_covariance(*prior)
    return multiscale.min_relative_entropy(energy, prior, temperatures, scales, **options)


def assert_moments(found, mean, covariance, tolerance=1e-10):
    assert_allclose(found.mean, mean, atol=tolerance)
    assert_allclose(dense(found.covariance), covariance, atol=tolerance)


@pytest.mark.parametrize(
    ("kind", "energy", "prior"),
    [
        *(("decimation", "dense", prior) for prior in PRIORS),
        *(("linear", "dense", prior) for prior in PRIORS),
        ("decimation", "diagonal", "diagonal"),
        ("decimation", "diagonal", "dense"),
        ("decimation", "squares", "none"),
        ("linear", "diagonal", "none"),
        ("linear", "squares", "dense"),
    ],
)
def test_agrees_with_the_literal_algorithm(kind, energy, prior):
    hessian = dense(np.diag(HESSIAN)) if energy == "diagonal" else HESSIAN
    moments = PRIORS[prior] and (MEAN, dense(PRIORS[prior][1]))
    for alphas in [[0, 0], [0.6, 0.6], [0, 0.9], *[[0.5, 1], [1, 1]] * (moments is not None)]:
        schedule, tilts = multiscale.schedule(0.3, 1.0 * np.array(alphas)), 1 - np.array(alphas)
        solution = solve(ENERGIES[energy], PRIORS[prior], schedule, scales_of(kind))
        truth = oracles.gaussian_literal(hessian, LINEAR, moments, 0.3, tilts, MATRICES[kind])
        assert_moments(solution.distribution, *truth)
        finite = np.nan_to_num(np.array(schedule.temperatures), posinf=0)
        least = oracles.gaussian_objective(*truth, hessian, LINEAR, moments, finite, MATRICES[kind])
        assert_allclose(solution.free_energy, least, atol=1e-10)
    assert solution.distribution.is_diagonal == (energy == prior == "diagonal")


@pytest.mark.parametrize("kind", MATRICES)
@pytest.mark.parametrize("prior", ["none", "dense"])
def test_agrees_with_direct_minimisation_over_gaussians(kind, prior):
    temperatures, scales, matrices = [0.7, 0.4, 1.5], scales_of(kind), MATRICES[kind]
    *truth, least = oracles.gaussian_direct(HESSIAN, LINEAR, PRIORS[prior], temperatures, matrices)
    solution = solve(ENERGIES["dense"], PRIORS[prior], temperatures, scales)
    p, view = solution.distribution, matrices[1] @ matrices[0]
    assert_moments(p, *truth, tolerance=1e-6)
    assert_moments(solution.marginals[2], view @ truth[0], view @ truth[1] @ view.T, 1e-5)
    assert_allclose(solution.free_energy, least, atol=1e-9)
    if prior == "none":
        penalty = -multiscale.entropy(p, temperatures, scales)
    else:
        q = gaussian.from_covariance(*PRIORS[prior])
        penalty = multiscale.relative_entropy(p, q, temperatures, scales)
    assert_allclose(gaussian.mean_energy(p, ENERGIES["dense"]) + penalty, least, atol=1e-9)


@pytest.mark.parametrize("kind", MATRICES)
@pytest.mark.parametrize("alpha", [1 - 1e-4, 1 - 1e-9, 1.0])
def test_the_objective_is_the_free_energy_up_to_alpha_1(kind, alpha):
    schedule, scales = multiscale.schedule(0.3, alpha, 3), scales_of(kind)
    solution = solve(ENERGIES["dense"], PRIORS["dense"], schedule, scales)
    p, q = solution.distribution, gaussian.from_covariance(MEAN, COVARIANCE)
    penalty = multiscale.relative_entropy(p, q, schedule, scales)
    assert_allclose(gaussian.mean_energy(p, ENERGIES["dense"]) + penalty, solution.free_energy)


@pytest.mark.parametrize("alpha", [0.0, 0.6, 1.0])
def test_the_single_factorisation_agrees_with_the_general_route(alpha):
    problem = ENERGIES["dense"], PRIORS["diagonal"], multiscale.schedule(0.3, alpha, 3)
    fast = solve(*problem, gaussian.decimation(BLOCKS))
    general = solve(*problem, gaussian.coarsening(selection_matrices(BLOCKS)))
    assert_moments(fast.distribution, general.distribution.mean, general.distribution.covariance)
    assert_allclose(fast.free_energy, general.free_energy, atol=1e-12)


@pytest.mark.parametrize("relative", [False, True])
def test_agrees_with_the_discrete_solver_on_a_fine_grid(relative):
    hessian, linear, temperatures = np.array([[2, 0.9], [0.9, 1]]), np.array([1, -0.5]), [0.5, 1.0]
    axis, spacing = np.linspace(-14, 14, 281, retstep=True)
    points = np.stack(np.meshgrid(axis, axis, indexing="ij"), axis=-1)
    energies = ((points @ hessian / 2 - linear) * points).sum(axis=-1)
    grid, prior = discrete.decimation((281, 281)), (MEAN[:2], COVARIANCE[:2, :2])
    if relative:
        log_q = gaussian.log_density(gaussian.from_covariance(*prior), points)
        on_grid = multiscale.min_relative_entropy(energies, log_q, temperatures, grid)
    else:
        on_grid, prior = multiscale.max_entropy(energies, temperatures, grid), None
    energy = gaussian.Quadratic(hessian, linear)
    exact = solve(energy, prior, temperatures, gaussian.decimation((1, 1)))
    densities = np.exp(gaussian.log_density(exact.distribution, points))
    assert_allclose(np.exp(on_grid.distribution) / spacing**2, densities, atol=1e-9)
    # A differential entropy exceeds the grid's by log(spacing) for each coordinate.
    shift = 0 if relative else (2 * 0.5 + 1.0) * np.log(spacing)
    assert_allclose(on_grid.free_energy - shift, exact.free_energy, atol=1e-9)


@given(
    st.integers(0, 2**32).map(np.random.default_rng),
    st.tuples(st.floats(0.1, 5), st.floats(0, 5), st.floats(0, 5)),
    st.floats(1e-4, 0.3),
    st.sampled_from(list(MATRICES)),
    st.booleans(),
)
def test_no_perturbation_improves_a_solution(rng, temperatures, size, kind, relative):
    hessian, linear = oracles.random_covariance(rng, 5), rng.normal(size=5)
    prior = (rng.normal(size=5), oracles.random_covariance(rng, 5)) if relative else None
    solution = solve(gaussian.Quadratic(hessian, linear), prior, temperatures, scales_of(kind))
    bend, p = np.eye(5) + size * rng.normal(size=(5, 5)), solution.distribution
    moved = np.array(p.mean) + size * rng.normal(size=5), bend @ np.array(p.covariance) @ bend.T
    other = oracles.gaussian_objective(*moved, hessian, linear, prior, temperatures, MATRICES[kind])
    assert solution.free_energy < other


def test_a_prior_can_make_up_for_negative_curvature():
    """The paper's first Gibbs distribution does not exist here, but the optimum does."""
    hessian, prior = np.diag([-1.5, 1.0]) + 0.2, (np.zeros(2), np.eye(2))
    problem = prior, [1.0, 3.0]
    *truth, least = oracles.gaussian_direct(
        hessian, LINEAR[:2], *problem, selection_matrices((1, 1))
    )
    solution = solve(gaussian.Quadratic(hessian, LINEAR[:2]), *problem, gaussian.decimation((1, 1)))
    assert_moments(solution.distribution, *truth, tolerance=1e-6)
    assert_allclose(solution.free_energy, least)


@pytest.mark.parametrize(("x64", "tolerance"), [(True, 1e-10), (False, 1e-4)])
@pytest.mark.parametrize("blocks", [(100,), (2,) * 50], ids=["depth 1", "depth 50"])
def test_a_batch_of_alphas_at_any_depth(blocks, x64, tolerance):
    rng, alphas = np.random.default_rng(1), np.array([0, 0.1, 0.99, 1])
    hessian, linear = oracles.random_covariance(rng, 100), rng.normal(size=100)
    prior, steps = (rng.normal(size=100), rng.uniform(0.5, 2, 100)), selection_matrices(blocks)

    def at(alpha):
        schedule = multiscale.schedule(0.3, alpha, len(blocks))
        return solve(
            gaussian.Quadratic(hessian, linear), prior, schedule, gaussian.decimation(blocks)
        )

    with jax.enable_x64(x64):
        batch = jax.vmap(at)(alphas)
        found = np.array(batch.distribution.mean), np.array(batch.distribution.covariance)
    for mean, covariance, alpha in zip(*found, alphas, strict=True):
        tilts, moments = [1 - alpha] * len(steps), (prior[0], np.diag(prior[1]))
        truth = oracles.gaussian_literal(hessian, linear, moments, 0.3, tilts, steps)
        assert_allclose(mean, truth[0], atol=tolerance)
        assert_allclose(covariance, truth[1], atol=tolerance)
    assert np.isfinite(batch.free_energy).all()


@pytest.mark.parametrize("kind", MATRICES)
@pytest.mark.slow
def test_gradients_match_finite_differences(kind):
    @jax.jit
    def summary(jacobian, mean, variances, temperature, alpha):
        energy = gaussian.LeastSquares(jacobian, TARGET)
        if kind == "decimation":
            energy = gaussian.Quadratic(jacobian.T @ jacobian, TARGET @ jacobian)
        schedule = multiscale.schedule(temperature, alpha, 3)
        solution = solve(energy, (mean, variances), schedule, scales)
        p = solution.distribution
        return solution.free_energy + p.mean @ LINEAR + (p.covariance * HESSIAN).sum()

    scales, gradient = scales_of(kind), jax.jit(jax.grad(summary, range(5)))
    for alpha in (0.4, 1.0):
        arguments = JACOBIAN, MEAN, np.diag(COVARIANCE), 3.0, alpha
        oracles.assert_gradient_matches_differences(summary, *arguments, gradient=gradient)


def test_the_free_energys_gradients_are_the_solutions_moments():
    def free_energy(energy, temperatures):
        solution = solve(energy, None, temperatures, scales_of("decimation"))
        return solution.free_energy, solution

    energy = gaussian.Quadratic(HESSIAN, LINEAR, 0.0)
    gradient = jax.grad(free_energy, (0, 1), has_aux=True)
    (slopes, by_temperature), solution = gradient(energy, np.array([0.7, 0.0, 1.5]))
    p = solution.distribution
    assert_allclose(slopes.hessian, (p.covariance + jnp.outer(p.mean, p.mean)) / 2, atol=1e-12)
    assert_allclose(slopes.linear, -p.mean, atol=1e-12)
    assert_allclose(by_temperature, -multiscale.entropy_by_scale(p, solution.scales), atol=1e-12)


def test_a_mean_energy_without_a_prior_has_a_closed_form():
    temperatures, least = [0.7, 0.4, 1.5], -LINEAR @ np.linalg.solve(HESSIAN, LINEAR) / 2
    problem = ENERGIES["dense"], None, temperatures, scales_of("decimation")
    for above in (1e-3, 1.0, 1e6):
        solution = solve(*problem, mean_energy=least + above)
        assert_allclose(solution.multiplier, np.dot(temperatures, [5, 3, 1]) / (2 * above))
    with pytest.raises(ValueError, match="No multiple of the energy"):
        solve(*problem, mean_energy=least - 1)
    with pytest.raises(ValueError, match="no minimum"):
        solve(gaussian.Quadratic(HESSIAN - 5 * np.eye(5), LINEAR), *problem[1:], mean_energy=1.0)


@pytest.mark.parametrize(("share", "sign"), [(0.1, 1), (50, -1)])
def test_a_mean_energy_on_either_side_of_the_priors(share, sign):
    target = share * (np.trace(HESSIAN @ COVARIANCE) + MEAN @ HESSIAN @ MEAN) / 2
    problem = PRIORS["dense"], [0.7, 0.4, 1.5], scales_of("decimation")
    solution = solve(ENERGIES["dense"], *problem, mean_energy=target)
    assert np.sign(solution.multiplier) == sign
    assert_allclose(gaussian.mean_energy(solution.distribution, ENERGIES["dense"]), target)
    multiplier = float(solution.multiplier)
    plain = solve(gaussian.Quadratic(multiplier * HESSIAN, multiplier * LINEAR), *problem)
    assert_moments(solution.distribution, plain.distribution.mean, plain.distribution.covariance)
    assert_allclose(solution.free_energy, plain.free_energy)


def test_bad_input_is_named_or_gives_nan_under_a_trace():
    energy, scales = ENERGIES["dense"], scales_of("decimation")
    with pytest.raises(
        ValueError, match=r"5 coordinates, but the block sizes \(2, 2\) add up to 4"
    ):
        solve(energy, None, [1, 1], gaussian.decimation((2, 2)))
    with pytest.raises(ValueError, match="alpha 1"):
        solve(energy, None, multiscale.schedule(1.0, 1.0, 3), scales)
    with pytest.raises(TypeError, match="prior must be a Gaussian"):
        multiscale.min_relative_entropy(energy, np.zeros(5), [1, 1, 1], scales)
    with pytest.raises(TypeError, match="scales must come from"):
        solve(energy, None, [1, 1, 1], BLOCKS)

    def with_sign(sign):
        return solve(energy._replace(hessian=sign * HESSIAN), None, [1.0, 1.0, 1.0], scales)

    with pytest.raises(ValueError, match="no minimum"):
        with_sign(-1.0)
    batch = jax.vmap(with_sign)(np.array([1.0, -1.0]))
    for values in (batch.free_energy, batch.distribution.mean[:, 0], batch.marginals[2].mean[:, 0]):
        assert np.isnan(values).tolist() == [False, True]


@pytest.mark.slow
def test_an_intermediate_alpha_beats_both_ends_unless_the_prior_is_wide():
    """The paper's teacher-student setting, for a few teachers."""
    teacher, student = networks.residual(2, weight_variance=0.1), networks.residual(4)
    scales = gaussian.decimation([100] * 4)

    def predict(weights, x):
        kernels = enumerate(weights.reshape(4, 10, 10))
        return student.apply({"params": {f"Dense_{i}": {"kernel": k} for i, k in kernels}}, x)

    @jax.jit
    def risk(key, variance, alpha, temperature):
        teacher_key, input_key, draw_key = jax.random.split(key, 3)
        x = jax.random.normal(input_key, (530, 10))
        y = teacher.apply(teacher.init(teacher_key, x), x)["logits"]
        jacobian = jnp.tile(jnp.kron(x[:30], jnp.eye(10)), 4)  # at zero weights, for every layer
        energy = gaussian.Quadratic(
            jacobian.T @ jacobian / 15, (y - x)[:30].ravel() @ jacobian / 15
        )
        schedule = multiscale.schedule(temperature, alpha, 4)
        posterior = solve(energy, (np.zeros(400), variance), schedule, scales).distribution
        draws = gaussian.sample(draw_key, posterior, 4)
        outputs = jax.vmap(predict, (0, None))(draws, x[30:])["logits"]
        return ((outputs - y[None, 30:]) ** 2).sum(axis=-1).mean()

    for key in jax.random.split(jax.random.key(0), 3):
        for variance, winner in [(5e-5, 0.65), (5e-2, 0.0)]:
            best = {
                alpha: min(risk(key, variance, alpha, s) for s in np.logspace(-9.5, -2.5, 15))
                for alpha in (0.0, 0.65, 1.0)
            }
            assert min(best, key=best.get) == winner
