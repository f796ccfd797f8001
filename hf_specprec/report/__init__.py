"""A run's diagnostics file, and the HTML report that plots it."""
