"""Bounds on a risk, from divergences.

`pac_bayes_kl` holds with high probability, for any model. The others are Asadi & Abbe's, for their
residual network. Their *standing assumptions* are:

- the network of `networks.residual` with d layers, and the loss `|h_d - y|^2`;
- every weight matrix that can be drawn has spectral norm at most `1 / d`;
- n independent examples, with `|x| <= R`, the `input_norm`, and `|y| <= B`, the `target_norm`;
- a prior Q that does not depend on those examples.

They hold in expectation over the examples, so they are not certificates. No Gaussian meets
the norm constraint. `kl_by_scale` holds d divergences in nats, finest first, under decimation of
the layers. The constant `C = 2 sqrt(2) e R (e R + B)` is ours, not the paper's.
"""

from jaxgibbs.bounds._multiscale import (
    data_processing_gain,
    excess_risk,
    excess_risk_gain,
    generalization_gap,
    hoeffding,
    layer_change,
    optimal_temperatures,
    single_scale,
    teacher_student_gain,
)
from jaxgibbs.bounds._pac_bayes import pac_bayes_kl

__all__ = [
    "data_processing_gain",
    "excess_risk",
    "excess_risk_gain",
    "generalization_gap",
    "hoeffding",
    "layer_change",
    "optimal_temperatures",
    "pac_bayes_kl",
    "single_scale",
    "teacher_student_gain",
]
