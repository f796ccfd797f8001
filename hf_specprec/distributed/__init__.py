"""Moves gradients to the rank that owns each matrix, and updates back. All collectives are here, and no arithmetic."""
