"""Inference on arrays. Nothing here prints, plots or reads files."""
