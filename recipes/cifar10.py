"""Train a small ViT, or an MLP, on CIFAR-10.

python recipes/cifar10.py                      # about five minutes on two cores
python recipes/cifar10.py --model mlp
accelerate launch recipes/cifar10.py --size gpu
"""

from dataclasses import dataclass, field
from functools import partial

import datasets
import evaluate
import numpy as np
import torch
from command_line import parse_arguments
from common import select_first_rows
from delimited_text import Quoting
from inputs import load_images
from model_card import write_model_card
from pixel_mlp import PixelMLP, PixelMLPConfig
from transformers import PreTrainedModel, ViTConfig, ViTForImageClassification, ViTImageProcessorPil, set_seed

from hf_specprec import SpecPrecTrainer

HUB_DATASET = "uoft-cs/cifar10"
CREDIT = "CIFAR-10, collected and labelled by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton."
IMAGE_SIZE, MEAN, STD = 32, 0.47, 0.25

SIZES = {
    "cpu": {
        "output_dir": "runs/cifar10",
        "per_device_train_batch_size": 128,
        "per_device_eval_batch_size": 256,
        "learning_rate": 1e-3,
        "max_steps": 2_000,
        "logging_steps": 100,
    },
    "gpu": {
        "output_dir": "runs/cifar10",
        "width": 384,
        "layers": 8,
        "patch": 4,
        "shift": 4,
        "per_device_train_batch_size": 512,
        "per_device_eval_batch_size": 1_024,
        "learning_rate": 5e-4,
        "max_steps": 10_000,
        "logging_steps": 100,
        "dataloader_num_workers": 4,
        "bf16": True,
    },
}


@dataclass
class RecipeArguments:
    size: str = field(default="cpu", metadata={"choices": list(SIZES), "help": "Sets the other flags' defaults."})
    dataset_name: str = field(default=HUB_DATASET, metadata={"help": "A Hub dataset or a local directory."})
    quoting: Quoting = field(default="auto", metadata={"help": "Whether metadata.csv fields can be quoted."})
    max_train_samples: int | None = None
    max_eval_samples: int | None = None
    model: str = field(default="vit", metadata={"choices": ["vit", "mlp"]})
    width: int = field(default=128, metadata={"help": "The ViT's width: a multiple of 32, the size of a head."})
    mlp_width: int = field(default=384, metadata={"help": "The MLP's width."})
    layers: int = 3
    patch: int = 8
    shift: int = field(default=1, metadata={"help": "Maximum random translation of a training image, in pixels."})


class Accuracy(evaluate.Metric):
    """`evaluate.load("accuracy")` would need the Hub."""

    def _info(self) -> evaluate.MetricInfo:
        features = datasets.Features({"predictions": datasets.Value("int64"), "references": datasets.Value("int64")})
        return evaluate.MetricInfo(description="The fraction of correct predictions.", citation="", features=features)

    def _compute(self, predictions: list[int], references: list[int]) -> dict:
        return {"accuracy": float(np.mean(np.equal(predictions, references)))}


def compute_metrics(prediction) -> dict:
    metric = Accuracy(keep_in_memory=True)
    return metric.compute(predictions=prediction.predictions.argmax(-1), references=prediction.label_ids)


def augment_images(images: torch.Tensor, shift: int) -> torch.Tensor:
    """Randomly flip and translate each image of a (batch, height, width, 3) tensor, with edge padding."""
    batch_size = len(images)
    rows, columns = (torch.arange(IMAGE_SIZE) + torch.randint(-shift, shift + 1, (2, batch_size, 1))).clamp(
        0, IMAGE_SIZE - 1
    )
    columns = torch.where(torch.rand(batch_size, 1) < 0.5, columns, columns.flip(1))
    return images[torch.arange(batch_size).view(-1, 1, 1), rows.unsqueeze(2), columns.unsqueeze(1)]


def augment_inputs(shift: int, model: torch.nn.Module, args: tuple, inputs: dict) -> tuple[tuple, dict]:
    """Augment in the forward pass, where a resumed run has the same RNG state; a data loader prefetches."""
    if not model.training:
        return args, inputs
    return args, inputs | {"pixel_values": augment_images(inputs["pixel_values"].movedim(1, -1), shift).movedim(-1, 1)}


def convert_to_inputs(batch: dict, shift: int | None) -> dict:
    images = torch.frombuffer(bytearray().join(batch["pixel_values"]), dtype=torch.uint8).view(
        -1, IMAGE_SIZE, IMAGE_SIZE, 3
    )
    images = images if shift is None else augment_images(images, shift)
    return {"pixel_values": (images.permute(0, 3, 1, 2) / 255 - MEAN) / STD, "labels": batch["labels"]}


def prepare_images(images: datasets.Dataset, shift: int | None = None) -> datasets.Dataset:
    """Decode the images once. With `shift`, each is augmented whenever it is read."""

    def decode_batch(batch: dict) -> dict:
        pixels = [image.convert("RGB").resize((IMAGE_SIZE, IMAGE_SIZE)).tobytes() for image in batch["img"]]
        return {"pixel_values": pixels, "labels": batch["label"]}

    decoded = images.map(decode_batch, batched=True, remove_columns=images.column_names, desc="Decoding")
    return decoded.with_transform(partial(convert_to_inputs, shift=shift))


def build_model(recipe: RecipeArguments, classes: list[str]) -> PreTrainedModel:
    config_options = {"num_hidden_layers": recipe.layers, "id2label": dict(enumerate(classes))}
    if recipe.model == "mlp":
        return PixelMLP(PixelMLPConfig(hidden_size=recipe.mlp_width, **config_options))
    config = ViTConfig(
        image_size=IMAGE_SIZE,
        patch_size=recipe.patch,
        hidden_size=recipe.width,
        intermediate_size=3 * recipe.width,
        num_attention_heads=recipe.width // 32,
        **config_options,
    )
    return ViTForImageClassification(config)


def main() -> None:
    recipe, args = parse_arguments(RecipeArguments, SIZES)
    with args.main_process_first(desc="Preparing the data"):
        (train, test), classes = load_images(recipe.dataset_name, recipe.quoting)
        train = prepare_images(select_first_rows(train, recipe.max_train_samples))
        test = prepare_images(select_first_rows(test, recipe.max_eval_samples))

    set_seed(args.seed)
    model = build_model(recipe, classes)
    model.register_forward_pre_hook(partial(augment_inputs, recipe.shift), with_kwargs=True)
    trainer = SpecPrecTrainer(model, args, train_dataset=train, eval_dataset=test, compute_metrics=compute_metrics)
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()

    metrics = trainer.evaluate()
    trainer.log_metrics("eval", metrics)
    trainer.save_metrics("eval", metrics)
    if trainer.is_world_process_zero():
        size = {"height": IMAGE_SIZE, "width": IMAGE_SIZE}
        ViTImageProcessorPil(size=size, image_mean=[MEAN] * 3, image_std=[STD] * 3).save_pretrained(args.output_dir)
        write_model_card(
            trainer,
            title="CIFAR-10",
            task="image-classification",
            hub_dataset=HUB_DATASET,
            dataset_name=recipe.dataset_name,
            credit=CREDIT,
            metrics={"loss": metrics["eval_loss"], "accuracy": metrics["eval_accuracy"]},
        )


if __name__ == "__main__":
    main()
