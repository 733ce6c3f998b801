"""Fusion in a room, by `models.room`. `fuse` chooses between it and `models.fusion`."""
