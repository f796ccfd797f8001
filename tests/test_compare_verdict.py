"""How `compare` selects its metric and decides, on synthetic trial results."""

import json
import math
import random
import subprocess
from pathlib import Path

import pytest

from hf_specprec.__main__ import main
from hf_specprec.cli.metric import select_metric
from hf_specprec.cli.run import LaunchOptions
from hf_specprec.cli.trial_result import TrialResult
from hf_specprec.cli.verdict import decide, format_summary, format_verdict, needs_shorter_trials

TWO_SETS = {"eval_a_": 400, "eval_a_b_": 400}


def create_result(logs, seconds=8, example_counts=None, **fields):
    """A trial that logs `logs` at each of its 4 steps. A number stands for its loss."""
    logs = logs if isinstance(logs, dict) else {"loss": logs}
    history = [logs | {"step": step} for step in range(1, 5)]
    return TrialResult(4, 1e-3, seconds / 4, 10**6, history, example_counts or {}, **fields)


def decide_between(first, second, requested_name=None):
    metric = select_metric(first[0], requested_name)
    return decide(metric, {"A": [first], "B": [second]})


@pytest.mark.parametrize(
    ("extra_logs", "job_name", "requested_name", "expected_keys", "expected_direction"),
    [
        ({}, None, None, ("eval_a_loss", "eval_a_b_loss"), False),
        ({}, "f1", None, ("eval_a_f1", "eval_a_b_f1"), True),
        ({}, "eval_a_b_f1", None, ("eval_a_b_f1",), True),
        ({}, "f1", "a_loss", ("eval_a_loss",), False),
        ({"reward": 1}, None, None, ("reward",), True),
        ({"reward": 1}, "loss", None, ("reward",), True),
        ({"reward": 1, "eval_a_reward": 1}, None, None, ("eval_a_reward",), True),
        ({"reward": 1}, None, "loss", ("eval_a_loss", "eval_a_b_loss"), False),
        ({"eval_a_wer": 1}, None, "wer", ("eval_a_wer",), False),
        ({"rewards/margins": 1}, None, "rewards/margins", ("rewards/margins",), True),
    ],
)
def test_selects_the_jobs_metric(extra_logs, job_name, requested_name, expected_keys, expected_direction):
    logs = {"loss": 1} | {prefix + name: 1 for prefix in TWO_SETS for name in ("loss", "f1")} | extra_logs
    greater_is_better = job_name and not job_name.endswith("loss")
    result = create_result(logs, 8, TWO_SETS, metric_for_best_model=job_name, greater_is_better=greater_is_better)
    metric = select_metric(result, requested_name)
    assert (metric.keys, metric.greater_is_better) == (expected_keys, expected_direction)


def test_a_metric_of_one_set_is_displayed_for_every_set():
    metric = select_metric(create_result({"eval_a_f1": 0.5, "eval_a_b_f1": 0.7}, 8, TWO_SETS), "a_b_f1")
    assert metric.displayed_keys == ("eval_a_f1", "eval_a_b_f1")


def test_an_unknown_metric_or_direction_is_an_error():
    result = create_result({"loss": 1, "drift": 2})
    with pytest.raises(ValueError, match="does not log 'f1' .* one of: drift, loss"):
        select_metric(result, "f1")
    with pytest.raises(ValueError, match="pass --direction"):
        select_metric(result, "drift")
    assert not select_metric(result, "drift", "min").greater_is_better


def test_the_reward_outranks_the_policy_loss():
    verdict = decide_between([create_result({"loss": -1, "reward": 0.2})], [create_result({"loss": 1, "reward": 0.9})])
    assert (verdict.leader, verdict.lead) == ("B", pytest.approx(0.7))


@pytest.mark.parametrize(
    ("shorter_loss", "loss", "seconds", "expected"),
    [
        (3, 2.5, 8, "A won, with 2.00x less time"),
        (3, 4, 8, "A won, with at least 4.00x"),
        (3, 2.5, 2, "B won, with 2.00x less time, though A needs fewer steps"),
        (3, 2.5, 4.1, "Tie: A needs fewer steps, but the same time"),
        (3, 4, 1, "neither won for certain"),
        (3, 2.01, 4, "Tie: A leads by 0.01 in training loss, within the noise of 0.02"),
        (3, math.nan, 1, "A won: B diverged"),
        (math.nan, 2.5, 16, "A won, with at least 2.00x"),
        (math.inf, 2.5, 4, "neither won for certain"),
    ],
)
def test_the_verdict_ranks_by_time(shorter_loss, loss, seconds, expected):
    verdict = decide_between([create_result(2)], [create_result(loss, seconds)])
    text = format_verdict(select_metric(create_result(2)), verdict, [[create_result(shorter_loss, 2)]])
    assert expected in text and "nan" not in text


def test_trials_are_shortened_until_the_time_is_decided():
    metric, verdict = select_metric(create_result(2)), decide_between([create_result(2)], [create_result(4, 3)])
    half, quarter = [create_result(3, 4)], [create_result(5, 2)]
    assert [needs_shorter_trials(metric, verdict, trials) for trials in ([], [half], [half, quarter])] == [1, 1, 0]
    assert "in about 2.83 s, against 3 s" in format_verdict(metric, verdict, [half, quarter])


@pytest.mark.parametrize(
    ("losses", "is_tie"), [([2.9, 1.9, 2.8], True), ([2.005, 2.506, 3.005], False), ([2.001, 2.501, 3.001], True)]
)
def test_seeds_are_paired(losses, is_tie):
    verdict = decide_between(list(map(create_result, [2, 2.5, 3])), list(map(create_result, losses)))
    assert verdict.leader == "A" and (verdict.lead <= verdict.noise) == is_tie


@pytest.mark.parametrize("seed_count", [2, 3, 15])
def test_equal_optimizers_tie_in_95_percent_of_comparisons(seed_count):
    generator = random.Random(0)
    verdicts = [
        decide_between(*([create_result(generator.gauss(2, 0.1)) for _ in range(seed_count)] for _ in "AB"))
        for _ in range(400)
    ]
    assert 0.02 < sum(verdict.lead > verdict.noise for verdict in verdicts) / 400 < 0.08


@pytest.mark.parametrize(("example_count", "is_tie"), [(200, True), (20_000, False)])
@pytest.mark.parametrize("scale", [1, 100])
def test_one_seeds_accuracy_has_a_sampling_error(example_count, is_tie, scale):
    results = ([create_result({"eval_accuracy": scale * value}, 8, {"eval_": example_count})] for value in (0.83, 0.8))
    verdict = decide_between(*results, "accuracy")
    assert (verdict.lead <= verdict.noise) == is_tie


def test_one_seeds_fluctuating_reward_is_a_tie():
    fluctuating_result = create_result({})
    for logs, reward in zip(fluctuating_result.history, [0, 0.9, 0.3, 0.7], strict=True):
        logs["reward"] = reward
    verdict = decide_between([fluctuating_result], [create_result({"reward": 0.5})])
    assert verdict.noise > verdict.lead > 0.1


def test_a_sweep_compares_the_best_of_each_and_skips_a_rate_at_which_one_seed_diverged():
    losses = {"A": [[3, 3.1], [2, 2.1], [1, math.nan]], "B": [[2.1, 2], [2.5, 2.6], [4, 4]]}
    sweeps = {name: [list(map(create_result, row)) for row in rows] for name, rows in losses.items()}
    metric = select_metric(create_result(2))
    verdict = decide(metric, sweeps)
    assert verdict.best_trials == {"A": sweeps["A"][1], "B": sweeps["B"][0]}
    summary = format_summary(metric, sweeps, verdict, [])
    assert "Tie:" in summary and "diverged in 1 of 2" in summary and "2.050 ± 0.071" in summary
    assert "B's best learning rate is the lowest tried" in summary and "A's best" not in summary


def test_compare_runs_a_sweep_and_survives_a_failure_at_a_high_rate(tmp_path, monkeypatch, capsys):
    launches = []

    def simulate_trial(program, env):
        options = LaunchOptions(*json.loads(env["HF_SPECPREC_LAUNCH_OPTIONS"]))
        launches.append((options.optim, options.steps, options.learning_rate, options.seed_offset))
        if (options.optim, options.learning_rate) == ("muon", 0.1):
            return 1
        loss = {"muon": 3, "specprec": 2}[options.optim] + abs(math.log10(options.learning_rate) + 2)
        result = create_result(loss + (options.seed_offset + 20) / options.steps - 0.01 * len(launches), options.steps)
        result.learning_rate = options.learning_rate
        result.save(Path(options.output_directory))
        return 0

    monkeypatch.setattr(subprocess, "call", simulate_trial)
    flags = "--baseline muon --learning-rates 0.1,1e-3,0.01 --seeds 2 --steps 10"
    main(["compare", *flags.split(), "--output", str(tmp_path), __file__])
    assert len(set(launches)) == 14 and launches[-2:] == [("specprec", 5, 0.01, 0), ("specprec", 5, 0.01, 1)]
    output = capsys.readouterr().out
    assert "[12/12] SpecPrec, 10 steps, learning rate 0.1, seed 2 of 2" in output
    assert "failed in 2 of 2" in output and "SpecPrec reaches Muon's loss" in output
    assert "<h2>Comparison</h2>" in next(tmp_path.glob("*/report.html")).read_text(encoding="utf-8")
