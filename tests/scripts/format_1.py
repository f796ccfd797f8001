"""The run whose checkpoints are in tests/format_1: a ViT whose patch projection has the shape of its q, k and v.

Commit 6d10f37 wrote them, in one process and in two processes under FSDP2.
"""

import re

import torch
from helpers import ROOT, compute_cosine, copy_state, create_arguments, gather_tensor
from transformers import Trainer, TrainerCallback, ViTConfig, ViTForImageClassification

from hf_specprec import SpecPrecTrainer

FIXTURE_DIRECTORY = ROOT / "tests" / "format_1"
STATE_DICT_TYPES = ("FULL_STATE_DICT", "SHARDED_STATE_DICT")
SINGLE_PROCESS_DTYPES = {"full": torch.float32, "reference": torch.float32, "targeted": torch.bfloat16}
PATCH_PROJECTION_PREFIX = "2."


class StateRecorder(TrainerCallback):
    """Records the optimizer's tensors before the first step."""

    tensors = None

    def on_step_begin(self, args, state, control, optimizer, **kwargs):
        if self.tensors is None:
            self.tensors = copy_state(optimizer)


def run_trainer(
    output_directory,
    checkpoint=None,
    dtype=torch.float32,
    trainer_class: type[Trainer] = SpecPrecTrainer,
    callbacks=(),
    **changes,
):
    """The losses of all steps, the state before the first step, and the final weights."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = ViTForImageClassification(ViTConfig(image_size=4, patch_size=2, num_channels=2, **sizes)).to(dtype)
    images = torch.randn(8, 2, 4, 4).to(dtype)
    rows = [{"pixel_values": image, "labels": int(image.sum() > 0)} for image in images]
    settings = {"max_steps": 20, "learning_rate": 1e-3, "logging_steps": 1, "save_strategy": "steps", "save_steps": 7}
    trainer = trainer_class(
        model,
        create_arguments(output_directory, **settings | changes),
        train_dataset=rows,
        callbacks=[*callbacks, recorder := StateRecorder()],
    )
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    losses = [record["loss"] for record in trainer.state.log_history if "loss" in record]
    weights = torch.cat([gather_tensor(weight.detach()).flatten() for weight in model.parameters()])
    return losses, recorder.tensors, weights


def assert_state_is_loaded(path, loaded):
    """Every matrix's saved tensor is in `loaded`, except unused Oja state and the tensors whose unit has changed."""
    header = torch.load(path, weights_only=True)["param_groups"][0]["specprec"]
    assert header["format_version"] == 1
    rows = [row.float().flatten() for tensor in loaded.values() for row in (tensor, *torch.atleast_1d(tensor))]
    # Format 3 counts rotations per block, and format 1 per matrix.
    rows += [row.sum().view(1) for key, tensor in loaded.items() if "rotation_count" in key for row in tensor]

    assert sum(key.endswith(".oja_gate") for key in loaded) == 2

    def is_loaded(tensor, is_rescaled):
        values = tensor.float().flatten()
        candidates = (row for row in rows if row.shape == values.shape)
        if is_rescaled:
            return any(compute_cosine(row, values) > 0.9999 for row in candidates)
        return any(torch.allclose(row, values, rtol=0.005, atol=1e-6) for row in candidates)

    for key, tensor in header["tensors"].items():
        # AdamW updated the patch projection, which keeps its momentum's direction and its gradients' norm.
        is_converted = key.startswith(PATCH_PROJECTION_PREFIX) and not key.endswith(("exp_avg", "remainder"))
        # Only q and k have Oja by default now.
        is_dropped = ".oja_" in key and f"{key.partition('.')[0]}.oja_gate" not in loaded
        if not is_converted and not is_dropped and not re.search("oja_columns|log_usual_size|skipped", key):
            is_rescaled = key.endswith(".momentum") or key == PATCH_PROJECTION_PREFIX + "exp_avg"
            found = [is_loaded(each, is_rescaled) for each in (tensor if key.count(".") == 2 else [tensor])]
            # Under FSDP2, one tensor has the Oja state of q, k, v and the output projection.
            assert sum(found) >= (min(2, len(found)) if ".oja_" in key else len(found)), key


def assert_loss_decreases(losses):
    assert len(losses) == 20 and losses[7] <= losses[6] and losses[-1] < losses[7]
