"""Search for a run's best hyperparameters, and for the step count at which it reaches a loss."""

import math
from collections.abc import Callable

MOMENTUM_GRID = (0.4, 0.6, 0.75, 0.85, 0.9, 0.95, 0.98)


def get_grid_neighbours(name: str, value: float) -> list[float]:
    if name == "momentum":
        index = MOMENTUM_GRID.index(value)
        return [MOMENTUM_GRID[other] for other in (index - 1, index + 1) if 0 <= other < len(MOMENTUM_GRID)]
    # The loss depends only weakly on the learning rate of biases and norms.
    factor = 4 if name == "vector" else 2
    return [value * factor, value / factor]


def tune_hyperparameters(
    get_loss: Callable[[dict], float], run: dict, names: tuple[str, ...] = ("lr",), margin: float = 0
) -> dict:
    """Coordinate descent: move each of `names` along its grid until neither neighbour is better by over `margin`."""
    while get_loss(run) == math.inf:
        run = run | {"lr": run["lr"] / 2}
    for name in names:
        while True:
            neighbours = (run | {name: value} for value in get_grid_neighbours(name, run[name]))
            better = next((other for other in neighbours if get_loss(other) < get_loss(run) - margin), None)
            if better is None:
                break
            run = better
    return run


def bracket_target_loss(
    get_loss: Callable[[int], float], step_counts: list[int], start: int, target: float
) -> list[dict]:
    """Complete runs of decreasing or increasing length from `start`, until `target` lies between two losses."""
    is_reached = get_loss(start) <= target
    if is_reached:
        candidates = [steps for steps in reversed(step_counts) if steps <= start]
    else:
        candidates = [steps for steps in step_counts if steps >= start]
    runs = []
    for steps in candidates:
        runs.append({"steps": steps, "loss": get_loss(steps)})
        if (runs[-1]["loss"] <= target) != is_reached:
            break
    return sorted(runs, key=lambda run: run["steps"])
