"""`jaxgibbs flow`."""

import functools
import tempfile
import warnings
from pathlib import Path
from typing import Annotated, Any

import jax
import optax
import typer

from jaxgibbs import flow, information, networks
from jaxgibbs.cli import _choices, _data, _estimators, _output, _table
from jaxgibbs.cli._choices import Activation, Initializer, Optimizer


def _by_data(synthetic: Any, other: Any, help: str, **options: Any) -> Any:
    """An option whose default depends on the data."""
    return typer.Option(
        help=help, show_default=f"{synthetic} if synthetic, else {other}", **options
    )


def flow_command(
    data: _data.Data = "synthetic",
    label: _data.Label = None,
    test: _data.Test = None,
    drop: _data.Drop = None,
    numeric: _data.Numeric = None,
    categorical: _data.Categorical = None,
    missing: _data.Missing = None,
    decimal: _data.Decimal = None,
    widths: Annotated[
        str | None, _by_data("8,6,2", "96,32,CLASSES", "Units in each layer, the output last.")
    ] = None,
    activation: Annotated[Activation, typer.Option(help="Of the hidden layers.")] = Activation.relu,
    initializer: Annotated[
        Initializer | None, _by_data("glorot_uniform", "lecun_normal", "Of the weights.")
    ] = None,
    optimizer: Annotated[Optimizer, typer.Option(help="From optax.")] = Optimizer.adam,
    learning_rate: Annotated[
        list[str] | None,
        _by_data(0.01, 0.001, "Constant. Repeat it, or give 0.001,0.01, to compare several."),
    ] = None,
    momentum: Annotated[float | None, typer.Option(help="For sgd.")] = None,
    weight_decay: Annotated[
        float | None, typer.Option(help="For adamw.", show_default="0.0001")
    ] = None,
    batch_size: Annotated[int | None, _by_data("all", 128, "Examples per step.", min=1)] = None,
    epochs: Annotated[int | None, _by_data(1000, 300, "Passes over the data.", min=0)] = None,
    seeds: Annotated[int, typer.Option(help="How many runs.", min=1)] = 50,
    key: Annotated[
        int, typer.Option(help="The random key that all seeds come from.", min=0, max=2**32 - 1)
    ] = 0,
    estimator: Annotated[
        list[str] | None,
        typer.Option(
            help=f"{', '.join(_estimators.NAMES)}, with any options, as in kde:variance=0.1. "
            "Repeat it to compare several.",
            show_default="gibbs",
        ),
    ] = None,
    baseline: Annotated[
        bool | None,
        typer.Option(help="Measure shuffled labels too.", show_default="unless only gibbs"),
    ] = None,
    probe: Annotated[
        bool, typer.Option("--probe", help="Bound each layer's I(Y;T) with a linear probe too.")
    ] = False,
    measure_examples: Annotated[
        int | None,
        typer.Option(help="Measure on this many of each split.", show_default="all", min=1),
    ] = None,
    log_steps: Annotated[
        int | None,
        typer.Option(help="Measure at this many log-spaced steps, not each epoch.", min=2),
    ] = None,
    group_size: Annotated[
        int | None, typer.Option(help="Seeds per vmapped batch.", show_default="automatic", min=1)
    ] = None,
    checkpoint: Annotated[
        str | None,
        typer.Option(help="A folder to save in. The same command then goes on from there."),
    ] = None,
    trust_checkpoint: Annotated[
        bool,
        typer.Option(
            "--trust-checkpoint",
            help="Vouch that the options are the checkpoint's, as is needed after an upgrade.",
        ),
    ] = False,
    distributed: Annotated[
        bool, typer.Option("--distributed", help="Share the seeds among a cluster job's processes.")
    ] = False,
    output: Annotated[
        str | None,
        typer.Option(
            "--output", "-o", help="Writes OUTPUT.nc and OUTPUT.png.", show_default="flow-DATA"
        ),
    ] = None,
    overwrite: _output.Overwrite = False,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")] = False,
) -> None:
    """Train many seeds of an MLP, and measure what each layer knows.

    With no options, this is Lan & Barner's MLP1 on their synthetic images.
    """
    with _output.short_errors(), warnings.catch_warnings():
        # The table names these seeds.
        warnings.filterwarnings("ignore", ".* never learned")
        warnings.simplefilter("ignore", flow.DivergenceWarning)
        warnings.showwarning = lambda message, *_, **__: typer.echo(f"warning: {message}", err=True)
        if distributed:
            _join_cluster()
        leads = jax.process_index() == 0
        echo = typer.echo if leads else lambda _: None
        defaults = _choices.MLP1 if data == "synthetic" else _choices.MLP4
        initializer = initializer or defaults.initializer
        batch_size = batch_size or defaults.batch_size
        epochs = defaults.epochs if epochs is None else epochs
        rates = _choices.parse_rates(learning_rate or [str(defaults.learning_rate)])
        settings = _choices.optimizer_settings(optimizer, rates[0], momentum, weight_decay)
        grid = {"learning_rate": rates} if len(rates) > 1 else {}
        settings = {name: value for name, value in settings.items() if name not in grid}
        make_optimizer = functools.partial(getattr(optax, optimizer), **settings)

        estimators = {text: _estimators.parse(text) for text in estimator or ["gibbs"]}

        stem = _output.stem(output, "flow", data)
        result_path, figure_path = Path(f"{stem}.nc"), Path(f"{stem}.png")
        for path in (result_path, figure_path):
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
        classes = _data.count_classes(splits)
        layer_widths = (*defaults.hidden_widths, classes)
        if widths is not None:
            layer_widths = _choices.parse_widths(widths, classes)
        x = splits["train"][0]
        last_step = epochs * flow.steps_per_epoch(len(x), batch_size)
        # The Gibbs measure depends on the inputs' scale, so the user should see it.
        low, high = float(x.min()), float(x.max())
        echo(f"{data}: {len(x):,} examples, {classes} classes, inputs {low:.3g} to {high:.3g}")
        if encoding := _data.encoding(splits):
            echo(encoding)
        if numbering := _data.numbering(splits):
            echo(numbering)
        echo(
            f"{activation} MLP {'-'.join(map(str, layer_widths))}, "
            f"{optimizer} at {' and '.join(map('{:g}'.format, rates))}, "
            f"batch {batch_size or 'all'}"
        )
        sweep = functools.partial(
            flow.sweep,
            jax.random.key(key, impl="threefry2x32"),
            networks.mlp(
                layer_widths,
                activation=getattr(jax.nn, activation),
                initializer=getattr(jax.nn.initializers, initializer)(),
            ),
            splits["train"],
            optimizer=make_optimizer if grid else make_optimizer(),
            grid=grid,
            epochs=epochs,
            batch_size=batch_size,
            seeds=seeds,
            splits={name: _data.subset(split, measure_examples) for name, split in splits.items()},
            estimators=estimators,
            baseline=baseline,
            diagnostics={"probe": information.linear_probe} if probe else None,
            measure_at=None if log_steps is None else flow.log_steps(last_step, log_steps),
            checkpoint=checkpoint,
            trust_checkpoint=trust_checkpoint,
            group_size=group_size,
            progress=not quiet,
            notes={
                "data": data,
                "activation": activation,
                "initializer": initializer,
                "optimizer": optimizer,
                **settings,
            },
        )
        try:
            result = sweep()
        except flow.Interrupted as stop:
            if leads:
                _deliver_part(stop, Path(f"{stem}-partial.nc"), checkpoint)
            raise typer.Exit(128 + stop.signal) from None
        if leads:
            _deliver(result, result_path, figure_path, overwrite=overwrite)


def _join_cluster() -> None:
    try:
        jax.distributed.initialize()
    except ValueError as error:
        raise ValueError(
            f"--distributed needs a job that JAX knows, as from srun or on a TPU slice: {error}"
        ) from None


def _deliver_part(stop: flow.Interrupted, path: Path, checkpoint: str | None) -> None:
    if checkpoint is None:
        way_on = "To be able to go on after a stop, run it with --checkpoint FOLDER."
    elif not stop.save_failed:
        way_on = f"It is saved in {checkpoint}: to go on, run the same command again."
    else:
        way_on = "Its last save failed: the same command goes on from an earlier one."
    typer.echo(f"The sweep was stopped. {way_on}", err=True)
    if stop.result is not None:
        path = _output.free_name(path)
        _save(stop.result, path, overwrite=False)
        typer.echo(f"Measured up to step {int(stop.result.step[-1])}: {path}", err=True)


def _save(result: Any, path: Path, *, overwrite: bool) -> None:
    """The result would end with the process, so if it cannot go to `path` it goes somewhere."""
    try:
        flow.save(result, path, overwrite=overwrite)
    except OSError as error:
        try:
            spare = Path(tempfile.mkdtemp(prefix="jaxgibbs-"), path.name)
            flow.save(result, spare)
        except OSError:
            raise error from None
        raise OSError(f"{error} The result is in {spare} instead.") from None


def _deliver(result: Any, result_path: Path, figure_path: Path, *, overwrite: bool) -> None:
    """Writes before printing and prints even if writing fails, so one fault never costs both."""
    written = []
    try:
        # Another run may have taken the name while this one trained.
        if not overwrite:
            result_path = _output.free_name(result_path)
            figure_path = _output.free_name(result_path.with_suffix(".png"))
        _save(result, result_path, overwrite=overwrite)
        written.append(f"Result: {result_path}")
        if overwrite:
            # If drawing fails, the old figure must not pass for the new result's.
            figure_path.unlink(missing_ok=True)
        _output.write_figure(result, figure_path, compare=result.estimator.size > 1)
        written.append(f"Figure: {figure_path}")
    finally:
        _table.print_summary(result)
        typer.echo("\n".join(written))
