"""`jaxgibbs posterior`."""

import enum
import warnings
from pathlib import Path
from typing import Annotated, Any

import jax
import optax
import rich.box
import rich.console
import rich.table
import typer

from jaxgibbs import flow, networks, plot, posterior
from jaxgibbs.cli import _choices, _data, _output
from jaxgibbs.cli._choices import Activation

_HIDDEN_WIDTHS = (64, 32)
_BATCH_SIZE = 128
# Without noise that set is separable, and leaves nothing to be uncertain about.
_SYNTHETIC_NOISE = 0.3


class Structure(enum.StrEnum):
    kronecker = enum.auto()
    diagonal = enum.auto()
    dense = enum.auto()
    kernel = enum.auto()


class Solver(enum.StrEnum):
    laplace = enum.auto()
    gibbs = enum.auto()


def posterior_command(
    data: _data.Data = "synthetic",
    label: _data.Label = None,
    test: _data.Test = None,
    drop: _data.Drop = None,
    numeric: _data.Numeric = None,
    categorical: _data.Categorical = None,
    missing: _data.Missing = None,
    decimal: _data.Decimal = None,
    examples: Annotated[
        int | None, typer.Option(help="Train on this many.", show_default="all", min=1)
    ] = None,
    label_noise: Annotated[
        float | None,
        typer.Option(
            help="The share of labels, in every split, to replace by random ones.",
            show_default=f"{_SYNTHETIC_NOISE} if synthetic, else 0",
            min=0,
            max=1,
        ),
    ] = None,
    widths: Annotated[
        str | None,
        typer.Option(help="Units in each layer, the output last.", show_default="64,32,CLASSES"),
    ] = None,
    activation: Annotated[Activation, typer.Option(help="Of the hidden layers.")] = Activation.relu,
    epochs: Annotated[int, typer.Option(help="Of Adam, in batches of 128.", min=0)] = 50,
    learning_rate: Annotated[float, typer.Option(help="Constant.")] = 0.001,
    structure: Annotated[Structure, typer.Option(help="Of the curvature.")] = Structure.kronecker,
    solver: Annotated[Solver, typer.Option(help="gibbs moves the mean too.")] = Solver.laplace,
    last_layer: Annotated[
        bool, typer.Option("--last-layer", help="Freeze all layers but the last.")
    ] = False,
    alpha: Annotated[
        float, typer.Option(help="Above 0, earlier layers stay nearer to the prior.", min=0, max=1)
    ] = 0,
    key: Annotated[int, typer.Option(help="For the training.", min=0, max=2**32 - 1)] = 0,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", help="Writes OUTPUT.png.", show_default="posterior-DATA"),
    ] = None,
    overwrite: _output.Overwrite = False,
) -> None:
    """Train an MLP, tune a posterior on held-out examples, and score both on the test data."""
    with _output.short_errors():
        settings = _choices.optimizer_settings(_choices.Optimizer.adam, learning_rate, None, None)
        path = Path(f"{_output.stem(output, 'posterior', data)}.png")
        _output.require_writable(path, overwrite=overwrite)

        splits = _data.read(
            data,
            label=label,
            test=test,
            drop=drop,
            numeric=numeric,
            categorical=categorical,
            missing=missing,
            decimal=decimal,
        )
        if encoding := _data.encoding(splits):
            typer.echo(encoding)
        classes = _data.count_classes(splits)
        if label_noise is None:
            label_noise = _SYNTHETIC_NOISE if data == "synthetic" else 0
        if label_noise:
            splits = _data.with_random_labels(splits, label_noise, classes)
            typer.echo(f"{label_noise:.0%} of the labels are replaced by random ones")
        layers = _choices.parse_widths(widths, classes) if widths else (*_HIDDEN_WIDTHS, classes)
        rest, testing = (
            (splits["train"], splits["test"])
            if "test" in splits
            else _data.hold_out(splits["train"])
        )
        # The command has no use for a third split but this one, and should not drop it unsaid.
        others = [name for name in splits if name not in ("train", "test")]
        rest, validation = (rest, splits[others[0]]) if others else _data.hold_out(rest)
        if others:
            unused = f", and leaving out {', '.join(others[1:])}" * (len(others) > 1)
            typer.echo(f"Tuning on the split {others[0]}{unused}")
        train = _data.subset(rest, examples)
        typer.echo(
            f"{data}: {len(train[0]):,} examples to train, {len(validation[0]):,} to tune, "
            f"{len(testing[0]):,} to test\n{activation} MLP {'-'.join(map(str, layers))}, "
            f"{structure} curvature, {solver} posterior"
        )

        net = networks.mlp(layers, activation=getattr(jax.nn, activation))
        random_key = jax.random.key(key, impl="threefry2x32")
        options: dict[str, Any] = {
            "structure": structure.value,
            "groups": f"Dense_{len(layers) - 1}" if last_layer else None,
        }
        # Tracing alone refuses a structure that cannot fit, before any training is spent.
        jax.eval_shape(
            lambda: posterior.gauss_newton(
                net, net.init(random_key, train[0][:1]), train, **options
            )
        )
        with rich.console.Console(stderr=True).status("Training") as status:
            variables, _ = flow.run(
                random_key,
                net,
                train,
                optimizer=optax.adam(**settings),
                epochs=epochs,
                batch_size=_BATCH_SIZE,
                layers=["logits"],
                measure_at=[0],
            )
            curvature = posterior.gauss_newton(net, variables, train, **options)
            status.update("Tuning")
            with warnings.catch_warnings():
                # Its advice names options that only Python has. The scores say it instead.
                warnings.filterwarnings("ignore", "tune stopped at the edge")
                tuned = posterior.tune(
                    curvature, validation, solver=getattr(posterior, solver), alphas=alpha
                )
            candidates = {"plain": posterior.plain(curvature), "posterior": tuned.posterior}
            predictions = {name: posterior.predict(p, testing[0]) for name, p in candidates.items()}

        _print_scores(tuned, [posterior.scores(each, testing[1]) for each in predictions.values()])
        path = path if overwrite else _output.free_name(path)
        _output.save_figure(lambda: plot.reliability(predictions, testing[1]), path)
        typer.echo(f"Figure: {path}")


def _print_scores(tuned: posterior.Tuned, on_test: list[Any]) -> None:
    post = tuned.posterior
    if post.temperature == 0:
        typer.echo("No posterior beat the plain network on the tuning data, so that was kept.")
    else:
        typer.echo(
            f"Tuned: prior variance {post.prior_variance[0]:.3g}, "
            f"temperature {post.temperature:.3g}, alpha {float(post.alpha):g}"
        )
    if tuned.at_edge:
        typer.echo(
            "That is at the edge of the search. In Python, posterior.tune takes wider grids."
        )
    table = rich.table.Table("", box=rich.box.SIMPLE_HEAD, pad_edge=False)
    for split in ("tuning", "test"):
        for name in ("plain", "posterior"):
            table.add_column(f"{split}\n{name}", justify="right")
    columns: list[Any] = [tuned.plain_scores, tuned.scores, *on_test]
    names = ["NLL (nats)", "Brier score", "calibration error", "accuracy"]
    for name, row in zip(names, zip(*columns, strict=True), strict=True):
        table.add_row(name, *(f"{value:.4f}" for value in row))
    _output.console().print(table)
