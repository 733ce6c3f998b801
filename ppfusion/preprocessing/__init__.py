"""Validation, labelling, summary statistics, subsampling and tiling of the data."""
