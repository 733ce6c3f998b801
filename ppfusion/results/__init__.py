"""The result of any fit, and its file format."""
