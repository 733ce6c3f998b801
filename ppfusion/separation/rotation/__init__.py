"""Inference under the smooth prior: the subspace, and the rotation that the data leave free."""
