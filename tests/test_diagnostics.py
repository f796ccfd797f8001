import json
import math
import tracemalloc

import pytest
from helpers import PRESETS, create_arguments, create_llama, create_sequences, flatten_parameters, run_trainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import Trainer, TrainingArguments

from hf_specprec import SpecPrecCallback, SpecPrecTrainer
from hf_specprec.__main__ import main
from hf_specprec.optim.optimizer import SpecPrec
from hf_specprec.report import records
from hf_specprec.report.loss_spikes import find_spikes
from hf_specprec.report.runs import load_run

METRIC_NAMES = {"gate", "n_over_n_crit", "theta_squared", "spike_share", "residual", "rotated_share", "condition"}


@pytest.mark.parametrize("entry_point", ["trainer", "callback", "both"])
def test_metrics_are_logged_to_the_history_tensorboard_and_the_file_but_not_the_console(entry_point, tmp_path, capsys):
    args = create_arguments(tmp_path, TrainingArguments, logging_steps=4, report_to="tensorboard")
    callbacks = None if entry_point == "trainer" else [SpecPrecCallback()]
    trainer = run_trainer(
        Trainer if entry_point == "callback" else SpecPrecTrainer, create_llama(), args, callbacks=callbacks
    )
    last_record = trainer.state.log_history[2]
    assert {key.removeprefix("specprec/") for key in last_record if "specprec" in key} >= METRIC_NAMES | {
        "skipped_steps"
    }
    assert (
        0 < last_record["specprec/residual"] < 1
        and 0 < last_record["specprec/gate"] <= 1
        and last_record["specprec/condition"] > 10
    )

    events = EventAccumulator(str(next(tmp_path.rglob("events.out.*")))).Reload().Scalars("train/specprec/gate")
    assert [event.step for event in events] == [4, 8, 12] and events[-1].value == pytest.approx(
        last_record["specprec/gate"]
    )
    file_records = records.read_records(tmp_path)
    assert [record["step"] for record in file_records] == [4, 8, 12]
    assert set(file_records[-1]["layers"]["model.layers.1.self_attn.q_proj.weight"]) >= METRIC_NAMES
    console = capsys.readouterr().out
    assert "'loss'" in console and "specprec/" not in console


@pytest.mark.parametrize("preset", PRESETS)
def test_a_resumed_run_appends_to_the_file(preset, tmp_path):
    args = create_arguments(
        tmp_path, logging_steps=2, save_strategy="steps", save_steps=7, optim_args=f"preset={preset}"
    )
    run_trainer(SpecPrecTrainer, create_llama(), args)
    expected_records = records.read_records(tmp_path)
    with (tmp_path / records.FILE_NAME).open("a") as file:
        file.write('{"step": 5}\n[]\n{"step": 14, "sec')
    run_trainer(SpecPrecTrainer, create_llama(), args, tmp_path / "checkpoint-7")
    assert [record["layers"] for record in records.read_records(tmp_path)] == [
        record["layers"] for record in expected_records
    ]


def test_finds_loss_spikes():
    losses = [5 - 0.1 * step + 0.03 * (step % 2) for step in range(30)]
    assert find_spikes(losses) == []
    losses[12:14], losses[25] = [7, 6.5], math.nan
    assert find_spikes(losses) == [12, 25]


def test_report_is_self_contained_and_escapes_names(tmp_path):
    run_directory = tmp_path / "<script>$\\frac$"
    for step in (1, 2):
        fields = {"eval_<b>_loss": 3.0, "settings": {"<b>": "<script>"}}
        records.append_record(run_directory, step, step, fields, {"<b>$\\layer$": {"gate": 0.5, "residual": 0.1}})
    with (run_directory / records.FILE_NAME).open("ab") as file:
        file.write(b'{"step": 3, "seconds": 3, "layers": {"\xc3')
    run_trainer(
        SpecPrecTrainer, create_llama(), create_arguments(tmp_path / "adamw", optim="adamw_torch", logging_steps=6)
    )
    main(["report", str(run_directory), str(tmp_path / "adamw"), "--output", str(tmp_path / "page.html")])
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;" in page and "<script" not in page and "<b>" not in page
    assert page.count("src=") == page.count('src="data:image/png') == page.count("<figcaption>") == 5
    assert "<td>learning_rate<td>–<td>0.003" in page


def test_report_rejects_a_directory_without_records(tmp_path):
    with pytest.raises(SystemExit, match=f"there is no {tmp_path / records.FILE_NAME}"):
        main(["report", str(tmp_path)])


def test_update_sizes_are_averaged_by_role_and_plotted(tmp_path, monkeypatch):
    layer_metrics = {
        name: {"step_scale": value, "update_rms_over_lr": value, "update_rms_over_weight_rms": value / 100}
        for name, value in [
            ("model.layers.0.mlp.up_proj.weight", 1.0),
            ("model.layers.1.mlp.up_proj.weight", 3.0),
            ("lm_head.weight", 8.0),
        ]
    }
    monkeypatch.setattr(SpecPrec, "diagnostics", lambda _: layer_metrics)
    trainer = run_trainer(SpecPrecTrainer, create_llama(), create_arguments(tmp_path, max_steps=2, logging_steps=1))
    expected = {
        "specprec/update_rms_over_lr/mlp": 2,
        "specprec/update_rms_over_lr/head": 8,
        "specprec/update_rms_over_weight_rms/mlp": 0.02,
        "specprec/update_rms_over_weight_rms/head": 0.08,
    }
    logs = {key: value for key, value in trainer.state.log_history[0].items() if "specprec" in key}
    assert logs == expected | {"specprec/step_scale": 4, "specprec/skipped_steps": 0}
    assert expected.items() <= records.read_records(tmp_path)[0].items()
    main(["report", str(tmp_path), "--output", str(tmp_path / "page.html")])
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "Update size</h2>" in page and "Step-size multiplier</h2>" in page and "Oja gate" not in page


@pytest.mark.parametrize("failure", ["write", "compute"])
def test_a_failure_of_the_diagnostics_warns_once_and_does_not_change_training(failure, tmp_path, monkeypatch, caplog):
    def train_model(directory):
        args = create_arguments(directory, max_steps=3, logging_steps=1)
        return flatten_parameters(run_trainer(SpecPrecTrainer, create_llama(), args).model)

    expected_weights = train_model(tmp_path / "reference")
    if failure == "write":
        (tmp_path / records.FILE_NAME).mkdir()
    else:
        monkeypatch.setattr(SpecPrec, "diagnostics", lambda _: 1 / 0)
    assert train_model(tmp_path).equal(expected_weights)
    assert caplog.text.count(f"Could not {failure}") == 1


def test_each_trial_of_a_hyperparameter_search_has_its_own_file(tmp_path):
    trainer = SpecPrecTrainer(
        model_init=lambda: create_llama(),
        args=create_arguments(tmp_path, max_steps=2, logging_steps=1),
        train_dataset=create_sequences(),
        eval_dataset=create_sequences(8),
    )
    trainer.hyperparameter_search(lambda trial: {"learning_rate": 0.01 * (trial.number + 1)}, n_trials=2)
    for number, learning_rate in enumerate([0.01, 0.02]):
        run = records.read_records(tmp_path / f"run-{number}")
        assert run[0]["learning_rate"] == learning_rate and [record["step"] for record in run] == [1, 2, 2]


def test_resuming_and_reading_a_long_file_take_bounded_memory(tmp_path):
    layer_metrics = {f"layer.{index}": {"gate": 0.5} for index in range(20)}
    for step in range(1, 1201):
        records.append_record(tmp_path, step, step / 2, {"loss": 1.0}, layer_metrics)
    tracemalloc.start()
    seconds = records.truncate_records(tmp_path, 1100)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert seconds == 550 and peak_bytes < (tmp_path / records.FILE_NAME).stat().st_size / 3
    run = records.read_records(tmp_path)
    assert [record["step"] for record in run] == list(range(1, 1101))
    assert [record["step"] for record in run if record["layers"]] == list(range(1, 1101, 8))


def test_records_after_a_partial_write_or_a_failed_truncation_are_read(tmp_path, caplog):
    for step in (1, 2, 5):
        records.append_record(tmp_path, step, step, {"loss": 2.0}, {})
    with (tmp_path / records.FILE_NAME).open("a") as file:
        file.write('{"step": 6, "sec')
    records.append_record(tmp_path, 3, 3, {"loss": 1.0}, {})
    assert [(record["step"], record["loss"]) for record in records.read_records(tmp_path)] == [(1, 2), (2, 2), (3, 1)]
    assert "Skipping line 4 of" in caplog.text


def test_report_reads_the_trainer_state_of_a_stock_run(tmp_path):
    options = {"eval_strategy": "steps", "logging_steps": 1, "save_strategy": "steps", "save_steps": 5}
    args = create_arguments(tmp_path, TrainingArguments, max_steps=10, eval_steps=5, **options)
    trainer = run_trainer(Trainer, create_llama(), args, eval_dataset=create_sequences(8))
    expected_losses = records.get_series(trainer.state.log_history, "loss")
    for path in (tmp_path, tmp_path / "checkpoint-10", tmp_path / "checkpoint-10/trainer_state.json"):
        run = load_run(path)
        assert records.get_series(run, "loss") == expected_losses and not records.get_series(run, "seconds")
        assert {key for record in run for key in record if key.startswith("eval")} == {"eval_loss"}

    trainer.save_state()
    assert load_run(tmp_path)[-1]["seconds"] == pytest.approx(trainer.state.log_history[-1]["train_runtime"], 0.01)
    main(["report", str(tmp_path), str(tmp_path / "checkpoint-5"), "--output", str(tmp_path / "page.html")])
    assert f"<td>5<td>–<td>{expected_losses[4]:.4f}" in (tmp_path / "page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"log_history": [{"lo', "is not a valid trainer_state.json"),
        ('{"hidden_size": 8}', "no `log_history` list"),
        ('{"log_history": []}', "has no logged step"),
        (json.dumps({"log_history": [{"loss": 1}]}), "entry 0 of `log_history` has no integer `step`"),
    ],
)
def test_report_rejects_an_invalid_trainer_state(text, message, tmp_path):
    (tmp_path / "trainer_state.json").write_text(text)
    with pytest.raises(SystemExit, match=message):
        main(["report", str(tmp_path)])
