"""Inference for non-negative scenes: points at continuous positions, a smooth field, or both.

The posterior is a correlated Gaussian about the mode, with the Gauss-Newton curvature. Its
log evidence selects the scene's terms, the number of points and the kernel's form.
"""
