"""Assign a role and update methods to each parameter of a model."""

from .builder import Targets, describe_targets

__all__ = ["Targets", "describe_targets"]
