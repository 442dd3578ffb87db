"""Making a checkpoint's measurements again, as evidence that it belongs to this sweep."""

import numpy as np

from jaxgibbs.flow._groups import Groups
from jaxgibbs.flow._wave import Snapshot, Wave, named

# Room for another device or library to round otherwise, which can move an example to another bin.
_RELATIVE, _ABSOLUTE, _BITS = 5e-3, 1e-4, 0.02


def differences(groups: Groups, seeds: range, saved: Snapshot) -> list[str]:
    """For one group of seeds, at those measured steps whose weights are known: 0 and the last."""
    few = seeds[: groups.seeds]
    for row in np.flatnonzero(np.isin(saved.measured_steps, [0, saved.step])):
        step = int(saved.measured_steps[row])
        wave = Wave(groups, few, np.array([step]), None)
        if step:
            wave.take_weights([leaf[: len(few)] for leaf in saved.learned])
        wave.record([groups.observe(wave.states[0], step)])
        found = {name: column[:, 0] for name, column in named(wave.table).items()}
        stored = {name: column[: len(few), row] for name, column in saved.columns.items()}
        for name in dict.fromkeys(["loss", *stored, *found]):
            # A tie can turn the accuracy, and the facts already vouch for the ceilings.
            compared = name == "loss" or name.startswith(("i_", "diagnostics."))
            if compared and not _close(name, stored.get(name), found.get(name)):
                what = name.removeprefix("diagnostics.")
                return [f"{what} at step {step}: measuring it again gives other values"]
    return []


def _close(name: str, stored: np.ndarray | None, found: np.ndarray | None) -> bool:
    if stored is None or found is None or stored.shape != found.shape:
        return False
    slack = _BITS if name.startswith("i_") else _ABSOLUTE
    return np.allclose(found, stored, _RELATIVE, slack, equal_nan=True)
