"""End-to-end runs of the recipes on small generated datasets."""

import json
from pydoc_data.topics import topics

import datasets
import numpy as np
import pytest
import torch
from helpers import ROOT, create_llama, create_tokenizer, find_free_port, launch_distributed, run_python
from huggingface_hub import ModelCard
from PIL import Image
from transformers import AutoModelForCausalLM, AutoModelForImageClassification, AutoTokenizer, ViTImageProcessorPil

from hf_specprec.report import records


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    texts = [text[:2_000] for text in topics.values()]
    # The class is the image's dominant color channel.
    labels = np.arange(96) % 3
    pixels = np.random.default_rng(0).integers(0, 100, (96, 32, 32, 3)) + 150 * np.eye(3)[labels][:, None, None]
    features = datasets.Features(
        {"img": datasets.Image(), "label": datasets.ClassLabel(names=["red", "green", "blue"])}
    )
    columns = {"img": [Image.fromarray(image.astype(np.uint8)) for image in pixels], "label": labels}
    for split in ("train", "validation"):
        datasets.Dataset.from_dict({"text": texts}).to_parquet(directory / "text" / f"{split}.parquet")
    for split in ("train", "test"):
        datasets.Dataset.from_dict(columns, features).to_parquet(directory / "images" / f"{split}.parquet")
    return directory


def read_card_metrics(directory):
    return {
        result.metric_type: result.metric_value for result in ModelCard.load(directory / "README.md").data.eval_results
    }


def test_tinystories_matches_between_one_and_two_processes(data_directory, tmp_path):
    flags = ["--dataset_name", data_directory / "text"]
    flags += ["--max_steps=20", "--width=32", "--layers=1", "--vocab_size=300", "--context=32"]
    output = run_python("recipes/tinystories.py", *flags, "--output_dir", tmp_path / "one_process").stdout
    assert "SpecPrec, preset full" in output and "eval_perplexity" in output and "Sample story:\nOnce upon" in output
    model, saved_tokenizer = (
        AutoModelForCausalLM.from_pretrained(tmp_path / "one_process"),
        AutoTokenizer.from_pretrained(tmp_path / "one_process"),
    )
    tokens = saved_tokenizer(topics["assert"], return_tensors="pt").input_ids[:, :32]
    assert model(tokens, labels=tokens).loss < 5

    launch_distributed(
        "recipes/tinystories.py", *flags, "--output_dir", tmp_path / "two_processes", "--per_device_train_batch_size", 8
    )
    assert read_card_metrics(tmp_path / "two_processes")["loss"] == pytest.approx(
        read_card_metrics(tmp_path / "one_process")["loss"], abs=0.03
    )
    assert "\n2 x " in (tmp_path / "two_processes/README.md").read_text()


@pytest.mark.parametrize("model_type", ["vit", "mlp"])
def test_cifar10_trains_from_json_config(model_type, data_directory, tmp_path):
    config = {
        "dataset_name": str(data_directory / "images"),
        "output_dir": str(tmp_path),
        "model": model_type,
        "max_steps": 20,
    }
    config |= {
        "width": 32,
        "mlp_width": 32,
        "per_device_train_batch_size": 16,
        "save_steps": 8,
        "save_total_limit": 3,
    }
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    run_python("recipes/cifar10.py", tmp_path / "config.json")
    assert read_card_metrics(tmp_path)["accuracy"] > 0.9

    model = AutoModelForImageClassification.from_pretrained(tmp_path, trust_remote_code=True)
    inputs = ViTImageProcessorPil.from_pretrained(tmp_path)(
        Image.new("RGB", (32, 32), (50, 200, 50)), return_tensors="pt"
    )
    assert model.config.id2label[torch.argmax(model(**inputs).logits).item()] == "green"

    if model_type == "vit":
        config |= {"resume_from_checkpoint": str(tmp_path / "checkpoint-8"), "output_dir": str(tmp_path / "resumed")}
        (tmp_path / "config.json").write_text(json.dumps(config))
        run_python("recipes/cifar10.py", tmp_path / "config.json")
        assert (tmp_path / "resumed/model.safetensors").read_bytes() == (tmp_path / "model.safetensors").read_bytes()


@pytest.mark.parametrize(("method", "weights_name"), [("lora", "adapter_model"), ("full", "model")])
def test_finetune_lowers_loss(method, weights_name, tmp_path):
    create_llama().save_pretrained(tmp_path / "base")
    create_tokenizer().save_pretrained(tmp_path / "base")
    (tmp_path / "notes.txt").write_text(60 * "w3 w4 w5 w6 w7 w8 w9\n\n")
    flags = f"--model_name_or_path base --dataset_name notes.txt --method {method} --context 8 --logging_steps 1"
    output = run_python(ROOT / "recipes/finetune.py", *flags.split(), cwd=tmp_path).stdout
    first_record = records.read_records(tmp_path / "runs/finetune")[0]
    assert (
        first_record["settings"]["learning_rate"] == {"lora": 2e-4, "full": 2e-5}[method]
        and "SpecPrec, preset" in output
    )
    assert json.loads((tmp_path / "runs/finetune/eval_results.json").read_text())["eval_loss"] < first_record["loss"]
    assert (tmp_path / f"runs/finetune/{weights_name}.safetensors").exists()


def test_reports_unreachable_hub(tmp_path):
    environment = {"HF_ENDPOINT": f"http://127.0.0.1:{find_free_port()}", "HF_HOME": str(tmp_path)}
    result = run_python("recipes/cifar10.py", "--output_dir", tmp_path, check=False, **environment)
    assert result.returncode and "Hub is unreachable" in result.stderr and "Traceback" not in result.stderr


def test_quickstart_beats_adamw(tmp_path):
    output = run_python(
        ROOT / "recipes/quickstart.py", "--max_steps", 20, "--output_dir", tmp_path, HF_HUB_OFFLINE="1"
    ).stdout
    step, adamw_loss, specprec_loss = map(float, output.splitlines()[-3].split())
    assert step == 20 and specprec_loss < adamw_loss
    assert Image.open(tmp_path / "loss.png").width > 100
