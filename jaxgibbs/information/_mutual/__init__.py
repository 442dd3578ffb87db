"""Mutual information between continuous variables, by the best of several held-out models."""
