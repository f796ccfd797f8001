"""The torch Optimizer, and the plan that it builds once and runs at every step."""
