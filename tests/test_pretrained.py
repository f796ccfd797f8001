"""Real pretrained models, downloaded from the Hub."""

from pydoc_data.topics import topics

import peft
import pytest
import torch
from helpers import create_arguments
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_specprec import SpecPrecTrainer, create_optimizer, describe_targets
from hf_specprec.optim.lr_scaling import compute_lr_scales


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_lora_fine_tune(name, tmp_path):
    base_model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    handles = create_optimizer(base_model, lr=1e-3).get_active_handles()
    lr_scales, _, is_from_scratch = compute_lr_scales(handles)
    assert not is_from_scratch
    assert max(lr_scales[handle.param_index] for handle in handles if "embedding" in handle.spec.role) < 2

    model = peft.get_peft_model(base_model, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
    assert all(spec.jacobi and spec.oja == (spec.role in ("qk", "qkv")) for spec in describe_targets(model))
    tokens = (
        AutoTokenizer.from_pretrained(name)(topics["assignment"], return_tensors="pt").input_ids[0, :64].view(2, 32)
    )
    args = create_arguments(tmp_path, max_steps=6, learning_rate=1e-3, logging_steps=1)
    trainer = SpecPrecTrainer(model, args, train_dataset=[{"input_ids": row, "labels": row} for row in tokens])
    trainer.train()
    losses = [record["loss"] for record in trainer.state.log_history if "loss" in record]
    assert losses[-1] < losses[0] - 0.1
