"""A network's Jacobian, read from its traced program and held block by block."""
