"""The experiments of the two original descriptions. docs/findings.md gives the commands and the results."""
