"""Print the docs' tables from the saved results: `python -m benchmarks.tables`."""

import math
from collections.abc import Callable
from statistics import mean

from .saved import RESULTS, read_records
from .sweep import HYPERPARAMETERS
from .workloads import FROM_SCRATCH, WORKLOADS

_TUNED_LABELS = {"adamw": "AdamW, separate learning rates", "muon-rows": "Muon, equal rows", "muon": "Muon"}
_TUNED_LABELS |= {"soap": "SOAP", "kl-soap": "KL-SOAP"}
_ADAMW_LABELS = {"default lr": "AdamW, default learning rate", "best lr": "AdamW, best learning rate"}


def format_mean_and_range(values: list[float], digits: int) -> str:
    text = f"{mean(values):.{digits}f}"
    return text if len(values) == 1 else f"{text} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def format_table(header: list[str], rows: list[list]) -> str:
    return "".join("| " + " | ".join(map(str, row)) + " |\n" for row in (header, ["---"] * len(header), *rows))


def print_table(header: list[str], rows: list[list]) -> None:
    print(format_table(header, rows))


def read_last_records(name: str, *keys: str) -> list[dict]:
    """The last record of the results file `name` for each value of `keys`."""
    records = read_records(RESULTS / f"{name}.jsonl")
    return list({tuple(record[key] for key in keys): record for record in records}.values())


def read_results_by_workload(name: str) -> dict[str, dict]:
    """Each workload's last results by baseline, in the order of `WORKLOADS`."""
    results = {record["workload"]: record["baselines"] for record in read_last_records(name, "workload")}
    return {workload: results[workload] for workload in WORKLOADS if workload in results}


def _format_speed_up(result: dict) -> str:
    if "runs" not in result:
        return "–"
    if result["bound"] == "<":
        target = result["baseline_losses"][0] if "baseline_losses" in result else result["baseline"]["loss"]
        return f"behind: {min(run['loss'] for run in result['runs']):.3f} to {target:.3f}"
    return f"{'over ' * bool(result['bound'])}{result['speed_up']:.2f}×"


def _format_losses(baseline_losses: list[float], losses: list[float]) -> list[str]:
    baseline_loss, loss = mean(baseline_losses), mean(losses)
    digits = 4 if abs(baseline_loss - loss) < 0.01 else 3
    seeds = "" if len(losses) == 1 else f" ({len(losses)} seeds)"
    return [f"{baseline_loss:.{digits}f}", f"{loss:.{digits}f}{seeds}"]


def _format_comparison(result: dict) -> list[str]:
    return _format_losses(result["baseline_losses"], result["losses"])


def format_adamw_table() -> str:
    rows = []
    for workload, results in read_results_by_workload("comparisons").items():
        rows.append([workload])
        for name in _ADAMW_LABELS:
            rows[-1] += [f"{results[name]['lr']:g}", *_format_comparison(results[name])]
    header = ["workload", "default learning rate", "AdamW", "SpecPrec in half the steps"]
    return format_table([*header, "AdamW's best learning rate", "AdamW", "SpecPrec in equal steps"], rows)


def format_stress_tables() -> list[str]:
    rows = {record["experiment"]: record["rows"] for record in read_last_records("stress", "experiment")}
    regimes = [
        [row["job"], row["batch_size"], f"{row['lr']:g}", "linear" if row["decays"] else "constant"]
        + [*_format_losses(row["adamw"], row["specprec"]), f"{mean(row['specprec']) / mean(row['adamw']) - 1:+.1%}"]
        for row in rows["regimes"]
    ]
    forgetting = [
        [("SpecPrec" if row["optimizer"] == "specprec" else "AdamW") if row["lr"] else "untrained"]
        + [f"`{row['optim_args']}`" if row["optim_args"] else "", f"{row['lr']:g}"]
        + [f"{row[name]:.3f}" for name in ("loss", "other_loss")]
        for row in sorted(rows["forgetting"], key=lambda row: -row["loss"])
    ]
    oja = [
        [row["setting"], *(format_mean_and_range(row[key], 3) for key in ("none", "qk", "all"))] for row in rows["oja"]
    ]
    return [
        format_table(["job", "batch", "learning rate", "schedule", "AdamW", "SpecPrec", "difference"], regimes),
        format_table(["optimizer", "option", "learning rate", "loss on stories", "loss on other text"], forgetting),
        format_table(["job", "no Oja", "q and k", "every matrix"], oja),
    ]


def format_tuned_table() -> str:
    def format_hyperparameters(run: dict) -> str:
        values = ", ".join(f"{run[name]:g}" if name in run else "–" for name in HYPERPARAMETERS)
        return values + ", short memory" * run.get("short_memory", False)

    rows = [
        [
            workload,
            label,
            format_hyperparameters(results[name]["baseline"]),
            *_format_comparison(results[name]),
            _format_speed_up(results[name]),
        ]
        for workload, results in read_results_by_workload("comparisons").items()
        for name, label in _TUNED_LABELS.items()
        if name in results
    ]
    header = ["workload", "tuned baseline", "its hyperparameters", "its loss", "SpecPrec", "fewer steps"]
    return format_table(header, rows)


def format_lean_table() -> str:
    rows = [
        [workload, f"{result['lr']:g}", *_format_comparison(result), _format_speed_up(result)]
        for workload, results in read_results_by_workload("lean").items()
        for result in results.values()
    ]
    return format_table(["workload", "learning rate", "8-bit AdamW", "`lean` in half the steps", "fewer steps"], rows)


def format_time_table() -> str:
    labels = _ADAMW_LABELS | _TUNED_LABELS
    rows = [
        [workload, labels[name], f"{result['baseline']['seconds']:.1f}", _format_speed_up(result)]
        for workload, results in read_results_by_workload("time_to_loss").items()
        for name, result in results.items()
    ]
    return format_table(["workload", "baseline", "its seconds", "less time"], rows)


def format_headline_table() -> str:
    labels = {
        "sft": "LoRA on distilgpt2, with TRL",
        "distilbert": "DistilBERT classifier",
        "minilm": "MiniLM sentence pairs",
        "tinystories": "TinyStories Llama",
        "gpt2": "GPT-2",
        "cifar10": "CIFAR-10 ViT",
    }
    comparisons, rows = read_results_by_workload("comparisons"), []
    for workload, label in labels.items():
        results = comparisons[workload]
        muon_names = {"muon-rows", "muon"} & set(results)
        best_muon = min(muon_names, key=lambda name: results[name]["baseline_losses"], default=None)
        names = *_ADAMW_LABELS, "adamw", best_muon
        cells = [_format_speed_up(results[name]) if name in results else "–" for name in names]
        rows.append([f"{label}, {'from scratch' if workload in FROM_SCRATCH else 'fine-tuned'}", *cells])
    header = ["fewer steps to the loss of", "AdamW, tutorial's learning rate", _ADAMW_LABELS["best lr"]]
    return format_table([*header, _TUNED_LABELS["adamw"], "tuned Muon"], rows)


def format_step_tables() -> list[str]:
    records, names = read_last_records("steps", "shape"), ["adamw", "adamw-8bit", "muon", "soap", "full", "lean"]

    def format_cells(format_cell: Callable[[dict], str]) -> str:
        rows = [
            [record["shape"], *(format_cell(each) if each else "–" for each in map(record["optimizers"].get, names))]
            for record in records
        ]
        return format_table(["shapes", "AdamW", "8-bit AdamW", "Muon", "SOAP", "SpecPrec", "`lean`"], rows)

    return [
        format_cells(lambda result: f"{result['ms']:,.{max(0, 1 - int(math.log10(result['ms'])))}f}"),
        format_cells(lambda result: f"{result['state']:.1f} / {result['peak']:.1f}"),
    ]


def format_traffic_table() -> str:
    rows = [
        [record["path"], *(f"{record[key]:.0f}" for key in ("bytes", "more bytes"))]
        for record in read_last_records("traffic", "path")
    ]
    return format_table(["backend", "bytes per weight", "further bytes"], rows)


def format_launch_table() -> str:
    record = read_records(RESULTS / "launches.jsonl")[-1]
    labels = {
        "calls per parameter": "Python calls in an update-only step, per further parameter",
        "update per shape": "launches in an update-only step, per shape",
        "update per step": "launches in an update-only step, whatever the model",
        "factors per shape": "further launches to update the curvature, per shape",
        "basis per shape": "further launches to update the basis, per shape",
        "basis per block size": "further launches to update the basis, per block size",
    }
    return format_table(["what", "count"], [[label, f"{record[key]:g}"] for key, label in labels.items()])


def format_state_table() -> str:
    labels = {
        "full": "SpecPrec",
        "full, bf16": "with bf16 weights",
        "lean": "`lean`",
        "lean, bf16": "with bf16 weights",
    }
    labels |= {"adamw-8bit": "8-bit AdamW", "adamw-8bit, Trainer": "as Trainer configures it"}
    records = read_last_records("state_sizes", "model")
    rows = [[record["model"], *(f"{record[key]:.2f}" for key in labels)] for record in records]
    return format_table(["model", *labels.values()], rows)


def format_scaling_table() -> str:
    def format_row(record: dict) -> list:
        def format_gigabytes(*names: str) -> list[str]:
            return [f"{record[f'{name}_bytes'] / 1e9:.2f}" for name in names]

        memory = [*format_gigabytes("state"), f"{record['imbalance']:.2f}"]
        memory += format_gigabytes("step_peak", "save_peak", "largest_tensor")
        traffic = [record["collectives"], *format_gigabytes("sent"), f"{record['sent_bytes_per_weight']:.1f}"]
        return [record["model"], record["ranks"], *memory, *traffic]

    header = ["model", "ranks", "state", "state ÷ mean state", "step's peak", "save's peak", "largest saved tensor"]
    header += ["collectives", "sent", "all ranks' bytes per weight"]
    return format_table(header, list(map(format_row, read_last_records("scaling", "model", "ranks"))))


def format_tables_by_page() -> dict[str, list[str]]:
    loss_tables = [format_adamw_table(), format_tuned_table(), format_lean_table(), format_time_table()]
    cost_tables = [format_launch_table(), format_traffic_table(), *format_step_tables()]
    return {
        "README.md": [format_headline_table()],
        "docs/performance.md": [*loss_tables, *format_stress_tables(), *cost_tables, format_state_table()],
        "docs/support.md": [format_scaling_table()],
    }


if __name__ == "__main__":
    print(*(table for tables in format_tables_by_page().values() for table in tables), sep="\n")
