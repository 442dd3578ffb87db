"""Sampling a multiscale Gibbs distribution, by Langevin dynamics at several speeds."""
