"""Estimate the steps or seconds needed to reach a target loss."""


def compute_cost_to_reach(runs: list[dict], target: float, cost: str) -> tuple[str, float]:
    """Interpolate the `cost` of a run that ends at loss `target` between the two complete runs that bracket it.

    The first item is "" for an interpolated value, ">" if the shortest run reaches `target`, and "<" if none does.
    """
    upper_index = next((index for index, run in enumerate(runs) if run["loss"] <= target), None)
    if not upper_index:
        return ("<", runs[-1][cost]) if upper_index is None else (">", runs[0][cost])
    shorter_run, longer_run = runs[upper_index - 1], runs[upper_index]
    fraction = (shorter_run["loss"] - target) / (shorter_run["loss"] - longer_run["loss"])
    return "", shorter_run[cost] * (longer_run[cost] / shorter_run[cost]) ** fraction
