"""Saved fits. A file holds arrays and JSON only, so loading one never runs code."""
