"""The saved form of the optimizer's state: its schema, validation and migration."""
