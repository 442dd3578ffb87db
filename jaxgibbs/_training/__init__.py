"""The training engine that `flow` and `posterior` share: likelihoods, batches and the step."""
