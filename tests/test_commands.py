"""`run` and `compare`, on scripts that do not import hf_specprec."""

import json
import re

import pytest
import torch
import yaml
from helpers import ROOT, create_llama, create_tokenizer, find_free_port, run_python

from hf_specprec.__main__ import main
from hf_specprec.report import records

SCRIPT = ROOT / "tests/scripts/unedited.py"


def test_run_under_torchrun_preserves_the_scripts_startup(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['SITE_MARKER'] = 'user'")
    launcher = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {find_free_port()}".split()
    )
    flags = "--optim", "specprec", "--output_dir", tmp_path / "out"
    command = *launcher, "-m", "hf_specprec", "run", SCRIPT, *flags
    output = run_python(*command, cwd=tmp_path, PYTHONPATH=str(tmp_path), GLOO_SOCKET_IFNAME="lo").stdout
    assert (
        output.count("SpecPrec, preset full") == 1
        and output.count("name=__main__ torch_imported=False marker=user") == 2
    )
    assert records.read_records(tmp_path / "out")[0]["settings"]["world_size"] == 2


@pytest.mark.parametrize("command", ["sft", "dpo"])
def test_trl_commands_with_a_yaml_config(command, tmp_path):
    """`trl` starts a subprocess. For sft its config selects SpecPrec; for dpo, `run --optim` overrides the config."""
    create_llama().save_pretrained(tmp_path / "model")
    create_tokenizer().save_pretrained(tmp_path / "model")
    row = {"text": "w3 w4 w5 w6"} if command == "sft" else {"prompt": "w3 w4", "chosen": " w5", "rejected": " w9"}
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.jsonl").write_text(8 * (json.dumps(row) + "\n"))
    config = {"model_name_or_path": "model", "dataset_name": "data", "output_dir": "out", "use_cpu": True}
    config |= {"max_steps": 4, "logging_steps": 1, "learning_rate": 0.003, "bf16": False, "report_to": "none"}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(config | {"optim": "specprec" if command == "sft" else "sgd"}))
    override_flags, optim_flags = (["--optim", "specprec"] * (command == name) for name in ("dpo", "sft"))
    run_python(
        "-m",
        "hf_specprec",
        "run",
        *override_flags,
        "-m",
        "trl.cli.main",
        command,
        "--config",
        "job.yaml",
        *optim_flags,
        cwd=tmp_path,
    )
    first_record, *_, last_record = records.read_records(tmp_path / "out")
    assert (
        first_record["settings"]["optimizer"] == "SpecPrec"
        and last_record["layers"]
        and last_record["loss"] < first_record["loss"]
    )
    assert type(torch.load(tmp_path / "out/training_args.bin", weights_only=False).optim) is str


def test_compare_runs_both_optimizers_and_preserves_user_files(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/keep.txt").write_text("user data")
    flags = [
        "--output_dir",
        "out",
        "--push_to_hub",
        "--save_steps",
        "2",
        "--eval_strategy",
        "steps",
        "--load_best_model_at_end",
    ]
    closed_endpoint = f"http://127.0.0.1:{find_free_port()}"
    output = run_python(
        "-m", "hf_specprec", "compare", "--steps", 20, SCRIPT, *flags, cwd=tmp_path, HF_ENDPOINT=closed_endpoint
    ).stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "specprec_compare"]
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["keep.txt"]

    adamw_loss, specprec_loss = (
        float(re.search(rf"{name} +0.001 +(\S+) +\S+ ms +\S+ MB", output)[1]) for name in ("AdamW", "SpecPrec")
    )
    assert specprec_loss < adamw_loss and "Judged by eval_loss" in output and "SpecPrec reaches AdamW's loss" in output
    assert "[1/2] AdamW, 20 steps: eval_loss" in output and "[3/3] SpecPrec, 10 steps (about" in output
    (comparison_directory,) = (tmp_path / "specprec_compare").iterdir()
    names = {path.name for path in comparison_directory.iterdir()}
    assert names - {"specprec-5"} == {"adamw-20", "specprec-20", "specprec-10", "report.html"}
    assert "reaches AdamW" in (comparison_directory / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("run", "name a script"),
        ("run missing.py", "missing.py is neither"),
        ("run --optim_args bitz=4 idle.py", "Did you mean 'bits'"),
        ("compare --steps 2 idle.py", "at least 8"),
        ("compare --seeds 0 idle.py", "--seeds must be at least 1; got 0"),
        ("compare --learning-rates 1e-3,nan idle.py", "must be positive and finite"),
        ("compare --baseline adafactr idle.py", "must be one of adamw, muon, .*adafactor"),
        ("compare idle.py", "ended without calling Trainer.train under AdamW"),
        ("compare -m idle 3", "failed with status 3"),
    ],
)
def test_rejects_an_invalid_command_line(command_line, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "idle.py").write_text("import sys; sys.exit(sum(map(int, sys.argv[1:])))")
    with pytest.raises(SystemExit, match=message):
        main(command_line.split())
