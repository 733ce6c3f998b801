"""Figures of a fit, and the web page that holds them."""
