"""The adapter for Equinox models. Equinox is optional, and is imported only when one is adapted."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jaxgibbs._core import _batching, _rows
from jaxgibbs.networks import _layers, _modes
from jaxgibbs.networks._network import (
    Layers,
    ModuleNetwork,
    Network,
    Variables,
    with_channels,
)

_ADVICE = (
    "model must be an equinox.Module, or a function that makes one from a key, as in "
    "from_equinox(lambda key: MyModel(10, key=key))."
)


class _Adapted(NamedTuple):
    """How to put a model together again, and call it.

    Attributes:
        model: its arrays are only shapes. Whatever else it holds serves as it is.
        state: the same for its `eqx.nn.State`, if it has one.
    """

    model: Any
    state: Any
    select: Callable[[Any], jax.Array] | None
    axis_names: tuple[Any, ...]
    blocks: _layers.Blocks


def from_equinox(
    model: Any,
    *,
    train_kwargs: Mapping[str, Any] | None = None,
    eval_kwargs: Mapping[str, Any] | None = None,
    logits: Callable[[Any], jax.Array] | None = None,
    blocks: type | Sequence[type] | None = None,
) -> Network:
    """Adapts an unmodified Equinox model, which takes one example at a time, as is its custom.

    The layers are the inputs of each Linear or Conv after the first, named as `"layers/1:in"`.
    Measuring is in `eqx.nn.inference_mode`. Training leaves each `inference` field as you set it,
    and gives a `__call__` that takes `key` a new one for each example.

    Every floating-point array of the model is in `variables["params"]`, under its path. A model
    with batch norm is called as `model(x, state)`, and its state is in `variables["state"]`.

    Args:
        model: a function `key -> model`, which gives each seed fresh weights. Or an instance: then
            `init` ignores its key, and returns the weights that the model has. In place of a model,
            either may be the pair `(model, state)` that `eqx.nn.make_with_state` gives.
        train_kwargs: further arguments of `__call__` in training. A switch needs none if it is
            named `inference`, or as in `from_linen`. A model that is wholly in inference mode is
            trained only if this is given, as `{}` at least.
        eval_kwargs: the same for measuring.
        logits: takes the model's output for one example to its logits, if that is something else.
        blocks: as in `from_linen`. An output has its units first if that axis is as long as the
            output channels of a Conv in the block.

    Returns:
        A `Network`, which takes batches.

    Examples:
        >>> import equinox as eqx
        >>> net = from_equinox(lambda key: eqx.nn.MLP(3, 2, width_size=8, depth=1, key=key))
        >>> x = jax.numpy.ones((5, 3))
        >>> list(net.apply(net.init(jax.random.key(0), x), x))
        ['layers/1:in', 'logits']
    """
    try:
        import equinox as eqx
    except ImportError as error:
        raise ImportError('from_equinox needs Equinox: pip install "jaxgibbs[equinox]".') from error

    example, state = eqx.filter_eval_shape(lambda key: _instance(model, key), jax.random.key(0))
    names = {getattr(each, "axis_name", None) for each in _modules(example)} - {None}
    adapted = _Adapted(example, state, logits, tuple(names), _layers.checked_blocks(blocks))

    def kwargs(given: Any, option: str, *, training: bool) -> dict[str, Any]:
        offered: Any = {
            **_modes.switches(training=training),
            "inference": not training,
            "key": None,
        }
        # Equinox's own layers take None to mean their field, which may have frozen one on purpose.
        own = inspect.signature(example.__call__).parameters.get("inference")
        if training and own is not None and own.default is None:
            del offered["inference"]
        return _modes.call_kwargs(example, offered, given, option, 1 + (state is not None))

    training = kwargs(train_kwargs, "train_kwargs", training=True)
    evaluation = kwargs(eval_kwargs, "eval_kwargs", training=False)
    net = ModuleNetwork(
        init=functools.partial(_init_equinox, model),
        apply=jax.jit(functools.partial(_apply, adapted, evaluation)),
        train=jax.jit(functools.partial(_train, adapted, training, train_kwargs is not None)),
    )
    return with_channels(net, _channels(adapted))


def _instance(model: Any, key: jax.Array) -> tuple[Any, Any]:
    """The model, and its state or None."""
    import equinox as eqx

    if not isinstance(model, eqx.Module | tuple):
        try:
            takes_name = "key" in inspect.signature(model).parameters
            model = model(key=key) if takes_name else model(key)
        except Exception as error:
            raise TypeError(f"{_ADVICE} Calling it with a key failed: {error}") from error
    model, state = model if isinstance(model, tuple) and len(model) == 2 else (model, None)
    if not isinstance(model, eqx.Module):
        raise TypeError(f"{_ADVICE} It gave a {type(model).__name__}.")
    if state is None and any(isinstance(each, eqx.nn.StateIndex) for each in _modules(model)):
        return eqx.nn.make_with_state(lambda: model)()
    return model, state


def _init_equinox(model: Any, key: jax.Array, x: Any) -> Variables:
    import equinox as eqx

    model, state = _instance(model, key)
    arrays = {path: leaf for path, leaf in _by_path(model).items() if eqx.is_array(leaf)}
    params = {path: leaf for path, leaf in arrays.items() if eqx.is_inexact_array(leaf)}
    others = {
        "buffers": {path: leaf for path, leaf in arrays.items() if path not in params},
        "state": jax.tree.leaves(state),
    }
    found = {"params": params} | {name: each for name, each in others.items() if each}
    return jax.tree.map(jax.numpy.asarray, found)


def _call(adapted: _Adapted, model: Any, kwargs: Any, key: Any, variables: Any, x: Any) -> Any:
    """One example's logits, and the leaves of the new state."""
    kwargs = kwargs | ({"key": key} if kwargs.get("key", ...) is None else {})
    if adapted.state is None:
        return _layers.checked_logits(model(x, **kwargs), adapted.select), []
    state = jax.tree.unflatten(jax.tree.structure(adapted.state), variables["state"])
    output, state = model(x, state, **kwargs)
    return _layers.checked_logits(output, adapted.select), jax.tree.leaves(state)


def _apply(adapted: _Adapted, kwargs: dict[str, Any], variables: Variables, x: Any) -> Layers:
    import equinox as eqx

    model, key = eqx.nn.inference_mode(_built(adapted, variables)), jax.random.key(0)

    def logits(model: Any, key: jax.Array, example: Any) -> jax.Array:
        return _call(adapted, model, kwargs, key, variables, example)[0]

    def layers(example: Any) -> Layers:
        if _batching.depends_on(key, lambda key: logits(model, key, example)):
            raise ValueError(
                "The model draws random numbers in inference mode. Give eval_kwargs that stop it."
            )
        return _layers.find_layers(
            None, lambda: logits(_marked(model, adapted.blocks), key, example), adapted.blocks
        )

    try:
        return jax.vmap(layers)(x)
    except Exception as error:
        error.add_note("An Equinox model is given one example at a time, without a batch axis.")
        raise


def _train(
    adapted: _Adapted, kwargs: Any, as_it_is: bool, key: jax.Array, variables: Variables, x: Any
) -> tuple[jax.Array, Variables]:
    model = _built(adapted, variables)
    modes = [each.inference for each in _modules(model) if hasattr(each, "inference")]
    if modes and all(modes) and not as_it_is:
        raise _modes.in_evaluation_mode(model, "adapt eqx.nn.inference_mode(model, False)")
    if len(adapted.axis_names) > 1:
        raise ValueError(f"The model names several batch axes, {adapted.axis_names}. Use one.")

    def of_example(key: jax.Array, example: Any) -> Any:
        return _call(adapted, model, kwargs, key, variables, example)

    axis_name = adapted.axis_names[0] if adapted.axis_names else None
    of_batch = jax.vmap(of_example, out_axes=(0, None), axis_name=axis_name)
    logits, state = of_batch(jax.random.split(key, _rows.count(x)), x)
    return logits, {**variables, **({"state": state} if state else {})}


def _built(adapted: _Adapted, variables: Variables) -> Any:
    arrays = {**variables["params"], **variables.get("buffers", {})}

    def filled(path: Any, leaf: Any) -> Any:
        return arrays[_name(path)] if isinstance(leaf, jax.ShapeDtypeStruct) else leaf

    return jax.tree.map_with_path(filled, adapted.model)


def _marked(model: Any, blocks: _layers.Blocks) -> Any:
    """Equinox has no interceptors, so a copy's layers become instances of a subclass."""

    def marked(name: str, node: Any) -> Any:
        node, kind = copy.copy(node), node.__class__
        object.__setattr__(node, "__class__", _marking(kind, name, bool(blocks)))
        return node

    return _map_layers(marked, model, blocks)


def _channels(adapted: _Adapted) -> dict[str, set[int]]:
    """By layer, the channels of the convolutions in it, which Equinox puts first."""
    import equinox as eqx

    found = {}

    def note(name: str, node: Any) -> None:
        own = [m for m in _modules(node) if isinstance(m, eqx.nn.Conv | eqx.nn.ConvTranspose)]
        found[f"{name}:in"] = {each.in_channels for each in own}
        found[f"{name}:out"] = {each.out_channels for each in own}

    _map_layers(note, adapted.model, adapted.blocks)
    return found


def _map_layers(function: Callable[[str, Any], Any], model: Any, blocks: _layers.Blocks) -> Any:
    """Replaces each outermost block, or else each linear layer, by `function(name, module)`."""
    import equinox as eqx

    def is_layer(node: Any) -> bool:
        return isinstance(node, blocks or (eqx.nn.Linear, eqx.nn.Conv, eqx.nn.ConvTranspose))

    def visit(path: Any, node: Any) -> Any:
        return function(_name(path) or "model", node) if is_layer(node) else node

    return jax.tree.map_with_path(visit, model, is_leaf=is_layer)


@functools.cache
def _marking(kind: Any, name: str, is_block: bool) -> type:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        own, mark = functools.partial(kind.__call__, self), _layers.mark_under_vmap
        return _layers.marked_call(name, own, args, kwargs, is_block=is_block, mark=mark)

    return type(kind)(kind.__name__, (kind,), {"__call__": call})


def _modules(tree: Any) -> list[Any]:
    """All that a module holds, at any depth, and itself."""
    import equinox as eqx

    inner = jax.tree.leaves(tree, lambda node: node is not tree and isinstance(node, eqx.Module))
    return [tree, *(m for each in inner if isinstance(each, eqx.Module) for m in _modules(each))]


def _by_path(tree: Any) -> dict[str, Any]:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")
