"""From the words of --estimator to estimators."""

import ast
import functools
import inspect
from typing import Any

from jaxgibbs import information

NAMES = ("gibbs", "binned", "adaptive_binned", "kde", "noisy_channel", "matrix_renyi")
_SUPPLIED_BY_THE_SWEEP = ("key", "num_classes")


def parse(text: str) -> information.Estimator:
    """Reads a name with any options, as in `kde:variance=0.1:bound=lower`."""
    name, *settings = text.split(":")
    if name not in NAMES:
        raise ValueError(f"--estimator {name} is unknown. Choose from {', '.join(NAMES)}.")
    estimator = getattr(information, name)
    keywords = inspect.getfullargspec(estimator).kwonlyargs
    known = [option for option in keywords if option not in _SUPPLIED_BY_THE_SWEEP]
    options = {}
    for setting in settings:
        option, equals, value = setting.partition("=")
        if not equals or option not in known:
            raise ValueError(
                f"--estimator {text}: write options as {name}:OPTION=VALUE:OPTION=VALUE. "
                f"The options of {name} are: {', '.join(known) or 'none'}."
            )
        options[option] = _value(value)
    return functools.partial(estimator, **options) if options else estimator


def _value(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
