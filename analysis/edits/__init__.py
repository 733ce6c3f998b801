"""Edits of the three stock programs, as modellers write them, each with data of a known truth."""
