"""Moves a model's named arrays: within a group, or from a publisher to its subscribers."""
