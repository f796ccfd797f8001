"""The `run`, `compare` and `report` commands."""
