"""Fine-tunes of pretrained image models, on CIFAR-10."""

from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForImageClassification

from .common import RECIPE_ARGS, Workload, load_images


def _load_image_classifier(data_directory: Path, name: str, image_size: int, **config_overrides) -> torch.nn.Module:
    model = AutoModelForImageClassification.from_pretrained(
        name, num_labels=10, ignore_mismatched_sizes=True, **config_overrides
    )
    next(model.base_model.children()).register_forward_pre_hook(
        lambda _, inputs: (torch.nn.functional.interpolate(inputs[0], size=image_size, mode="bilinear"), *inputs[1:])
    )
    return model


_load_images = partial(load_images, report_size=1_000)
_load_dinov2 = partial(_load_image_classifier, name="facebook/dinov2-small", image_size=56, num_hidden_layers=6)
_load_resnet = partial(_load_image_classifier, name="microsoft/resnet-18", image_size=64)

WORKLOADS = {
    "dinov2": Workload(_load_dinov2, _load_images, batch_size=32, steps=120, lr=5e-5, training_args=RECIPE_ARGS),
    "resnet": Workload(_load_resnet, _load_images, batch_size=32, steps=48, lr=5e-5),
}
