"""Does the multiscale posterior's wider spread help? Under a shift, in fine-tuning, and sampled.

One control is alpha 0 under the prior that is narrowed to give the same mean. The other is alpha 0
with one variance for all layers. Each tries as many settings, and is tuned on validation data.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from scipy import ndimage

from common import records, teachers
from common.options import parse
from jaxgibbs import flow, networks, posterior

# Takes the prior variances, the temperature and alpha to the validation loss and the test scores.
Trial = Callable[..., tuple[jax.Array, dict[str, jax.Array]]]

POSTERIORS = ["multiscale", "narrowed", "ordinary"]

options = parse(__doc__)


def steps(count: int) -> int:
    return options.choose(count, quick=100)


def trained(key: jax.Array, net: networks.Network, train: Any, **training: Any) -> Any:
    return flow.run(key, net, train, optimizer=optax.adam(0.01), measure_at=[0], **training)[0]


def shifted_inputs(key: jax.Array) -> Trial:
    """A linearised regression from 100 examples. The test inputs are moved by 3 deviations."""
    teacher_key, input_key, noise_key, train_key = jax.random.split(key, 4)
    teacher, net = (networks.mlp((n, n, 1), activation=jnp.tanh) for n in (16, 10))
    x, noise = jax.random.normal(input_key, (800, 4)).at[300:].add(1.5), 0.01
    y = teacher.apply(teacher.init(teacher_key, x), x)["logits"]
    y += noise**0.5 * jax.random.normal(noise_key, y.shape)
    train = x[:100], y[:100]
    variables = trained(train_key, net, train, likelihood="gaussian", epochs=300, batch_size=None)
    curvature = posterior.gauss_newton(
        net, variables, train, likelihood="gaussian", noise_variance=noise
    )

    def trial(**setting: Any) -> Any:
        post = posterior.gibbs(curvature, **setting)
        near, far = posterior.predict(post, x[100:300]), posterior.predict(post, x[300:])
        covered = abs(far.mean - y[300:]) < 1.96 * jnp.sqrt(far.variance + noise)
        scores = {"nll": posterior.scores(far, y[300:]).nll, "coverage": covered.mean()}
        return posterior.scores(near, y[100:300]).nll, scores

    return trial


DIGITS = networks.mlp((24, 24, 10))


@functools.cache
def pretrained() -> tuple[networks.Variables, jax.Array, jax.Array]:
    """A network for upright digits of 8 x 8 pixels, and the test digits turned by 30 degrees."""
    (x, y), (others, labels) = options.load("mnist")
    turned = ndimage.rotate(others, 30, axes=(1, 2), reshape=False, order=1)
    x, turned = (jax.image.resize(a, (len(a), 8, 8, 1), "linear") for a in (x, turned))
    return trained(jax.random.key(0), DIGITS, (x, y), epochs=3, batch_size=250), turned, labels


def fine_tuning(key: jax.Array, start: Any, x: jax.Array, y: jax.Array) -> Trial:
    """A variational posterior from 50 turned digits, with the pretrained network as prior mean."""
    order_key, train_key, draw_key = jax.random.split(key, 3)
    rows = jnp.resize(jax.random.permutation(order_key, len(y)), 1250)
    train, validation, test = ((x[each], y[each]) for each in jnp.split(rows, [50, 250]))

    def trial(**setting: Any) -> Any:
        post = posterior.variational(
            train_key,
            DIGITS,
            start,
            train,
            optimizer=optax.adam(optax.cosine_decay_schedule(0.02, steps(300))),
            epochs=steps(300),
            batch_size=None,
            prior_mean=start,
            initial_variance=1.0,
            **setting,
        )
        near, far = (
            posterior.scores(posterior.predict_by_sampling(draw_key, post, x, draws=32), y)
            for x, y in (validation, test)
        )
        return near.nll, {"nll": far.nll, "accuracy": far.accuracy}

    return trial


def sampled_student(key: jax.Array) -> Trial:
    """Langevin draws of the student, with its first two layers as one scale and the rest as one."""
    net, count = teachers.student, teachers.EXAMPLES
    x, y, draw_key = teachers.draw_examples(key)

    def trial(**setting: Any) -> Any:
        post = posterior.langevin(
            draw_key,
            net,
            net.init(key, x),
            (x[:count], y[:count]),
            likelihood="gaussian",
            noise_variance=count / 2,
            groups=[("Dense_0", "Dense_1"), ("Dense_2", "Dense_3")],
            epochs=steps(20_000),
            batch_size=None,
            chains=4,
            draws=options.choose(200, quick=50),
            **setting,
        )
        for_choosing, risk = teachers.risks(draw_key, post, x[count:], y[count:])
        return for_choosing, {"risk": risk, "mixed": post.chains.mixed.astype(float)}

    return trial


class Comparison(NamedTuple):
    problem: Callable[..., Trial]
    seeds: int
    depth: int
    variances: tuple[float, ...]
    temperatures: tuple[float, ...]
    alphas: tuple[float, ...]
    given: Callable[[], tuple[Any, ...]] = tuple


COMPARISONS = {
    "shifted inputs": Comparison(shifted_inputs, 200, 3, (0.1, 0.3, 1, 3), (0.3, 1, 3), (0.5, 0.8)),
    "fine-tuning": Comparison(
        fine_tuning, 30, 3, (0.003, 0.01, 0.03, 0.1), (0.1, 0.3, 1), (0.5, 0.8), pretrained
    ),
    # The colder one has the lower risk, but its chains do not mix. So each is reported by itself.
    "sampled, warm": Comparison(sampled_student, 20, 2, (5e-5,), (1e-5,), (0.7, 0.9)),
    "sampled, cold": Comparison(sampled_student, 20, 2, (5e-5,), (1e-6,), (0.7, 0.9)),
}


def by_seed(each: Comparison) -> Iterator[dict[str, Any]]:
    grid = np.array(list(itertools.product(each.variances, each.temperatures, each.alphas)))
    variance, temperature, alpha = grid[:: options.choose(1, quick=len(grid))].T
    narrowing = np.power.outer(1 - alpha, np.arange(each.depth)[::-1])
    # In the order of POSTERIORS. The ordinary one tries more variances in place of alphas.
    shares = np.stack(
        np.broadcast_arrays(1.0, narrowing, np.where(alpha > min(alpha), 0.5, 1)[:, None])
    )
    settings = {
        "prior_variance": variance[:, None] * shares,
        "temperature": np.stack([temperature] * 3),
        "alpha": np.outer([1, 0, 0], alpha),
    }

    @jax.jit
    def tuned(key: jax.Array, *given: Any) -> dict[str, jax.Array]:
        trial = each.problem(key, *given)
        losses, scores = jax.lax.map(lambda arm: jax.lax.map(lambda s: trial(**s), arm), settings)
        best = jnp.nanargmin(losses, axis=1)
        chosen = {name: values[jnp.arange(3), best] for name, values in scores.items()}
        return chosen | {"refused": jnp.isnan(losses).mean(axis=1)}

    for seed in range(options.seeds or options.choose(each.seeds, quick=2)):
        for score, values in jax.device_get(tuned(jax.random.key(seed), *each.given())).items():
            yield {"score": score, "seed": seed, **dict(zip(POSTERIORS, values, strict=True))}


rows = []
for name, comparison in list(COMPARISONS.items())[: options.choose(None, quick=3)]:
    for score, table in pd.DataFrame(by_seed(comparison)).groupby("score"):
        row = {"comparison": name, "score": score, "seeds": len(table)}
        row |= table[POSTERIORS].mean(skipna=False).to_dict()
        for control in POSTERIORS[1:]:
            change = (table.multiscale - table[control]).to_numpy()
            row[f"less_{control}"] = change.mean()
            row[f"less_{control}_95"] = records.half_width(change)
        print(*row.values(), flush=True)
        rows.append(row)
records.save_table(options, "spread", pd.DataFrame(rows))
