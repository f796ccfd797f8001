"""Small jobs in which a long update is harmful or a short one too slow. Each is a plain training loop."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
import peft
import tinystories
import torch
from common import load_splits, select_first_rows
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from hf_specprec import SpecPrecConfig, create_optimizer

from .saved import ROOT
from .workloads.common import load_stories, load_tokenizer
from .workloads.generators import GPT2

_VOCABULARY_SIZE, _CONTEXT_LENGTH, _HELD_OUT_TOKENS, _TRAIN_IMAGE_COUNT = 1_024, 32, 8_192, 46_000
_CONVERGED_PATH = ROOT / "runs" / "converged_llama.pt"


class Task(NamedTuple):
    model: nn.Module
    compute_loss: Callable[[int], Tensor]
    """On a random training batch of this size."""
    evaluate: Callable[[], dict[str, Tensor]]


@dataclass(frozen=True)
class Job:
    create_task: Callable[[Path], Task]
    lr: float
    batch_size: int
    steps: int
    decays: bool = False
    """Linearly to 0. Otherwise the learning rate is constant."""


def train_job(data_directory: Path, job: Job, optimizer_name: str, seed: int, optim_args: str | None = None) -> dict:
    """The final validation losses. The first call loads data, which must not advance the random stream."""
    job.create_task(data_directory)
    torch.manual_seed(seed)
    task = job.create_task(data_directory)
    _run_steps(task, job, optimizer_name, optim_args)
    with torch.no_grad():
        task.model.eval()
        return {name: round(loss.item(), 5) if loss.isfinite() else math.inf for name, loss in task.evaluate().items()}


def _run_steps(task: Task, job: Job, optimizer_name: str, optim_args: str | None = None) -> None:
    params = [param for param in task.model.train().parameters() if param.requires_grad]
    if optimizer_name == "adamw":
        optimizer = torch.optim.AdamW(params, job.lr, weight_decay=0.0, fused=True)
    else:
        optimizer = create_optimizer(task.model, SpecPrecConfig().with_optim_args(optim_args), lr=job.lr)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - job.decays * step / job.steps)
    for _ in range(job.steps):
        task.compute_loss(job.batch_size).backward()
        nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


def _create_language_task(model: nn.Module, tokens: Tensor, held_out: dict[str, Tensor]) -> Task:
    def compute_loss(input_ids: Tensor) -> Tensor:
        return model(input_ids=input_ids, labels=input_ids, use_cache=False).loss

    windows = tokens.unfold(0, _CONTEXT_LENGTH, 1)
    return Task(
        model,
        lambda batch_size: compute_loss(windows[torch.randint(len(windows), (batch_size,))]),
        lambda: {name: compute_loss(each.view(-1, _CONTEXT_LENGTH)) for name, each in held_out.items()},
    )


@cache
def _load_tokens(data_directory: Path) -> Tensor:
    stories = select_first_rows(load_stories(data_directory)[0], 5_000)
    tokenizer = tinystories.train_tokenizer(stories, _VOCABULARY_SIZE)
    return torch.tensor([token for ids in tokenizer(list(stories["text"])).input_ids for token in ids])


def create_llama_task(data_directory: Path, width: int = 64) -> Task:
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": max(1, width // 32)}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=_VOCABULARY_SIZE, num_hidden_layers=2, **sizes))
    tokens = _load_tokens(data_directory)
    return _create_language_task(model, tokens[_HELD_OUT_TOKENS:], {"loss": tokens[:_HELD_OUT_TOKENS]})


def create_converged_task(data_directory: Path) -> Task:
    """The Llama after 1,500 steps of AdamW, which are run once."""
    if not _CONVERGED_PATH.exists():
        torch.manual_seed(0)
        task = create_llama_task(data_directory, 96)
        _run_steps(task, Job(create_llama_task, 3e-3, 16, 1_500, decays=True), "adamw")
        _CONVERGED_PATH.parent.mkdir(exist_ok=True)
        torch.save(task.model.state_dict(), _CONVERGED_PATH)
    task = create_llama_task(data_directory, 96)
    task.model.load_state_dict(torch.load(_CONVERGED_PATH))
    return task


@cache
def _load_reduced_gpt2(data_directory: Path) -> tuple[nn.Module, Tensor, Tensor]:
    """distilgpt2 with only the tokens that occur, which halves a step. Then stories, and Python's documentation."""
    texts = (
        " ".join(select_first_rows(load_stories(data_directory)[0], 300)["text"]),
        " ".join(topics["execmodel"].split()),
    )
    stories, documentation = (torch.tensor(load_tokenizer(GPT2)(text, verbose=False).input_ids) for text in texts)
    used_tokens, tokens = torch.cat([stories, documentation]).unique(return_inverse=True)
    model = AutoModelForCausalLM.from_pretrained(GPT2)
    embeddings = model.get_input_embeddings().weight.detach()[used_tokens]
    model.resize_token_embeddings(len(used_tokens)).weight.data.copy_(embeddings)
    return model, *tokens.split([len(stories), len(documentation)])


def create_lora_task(data_directory: Path) -> Task:
    model, stories, documentation = _load_reduced_gpt2(data_directory)
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", fan_in_fan_out=True)
    held_out = {"loss": stories[:1_536], "other_loss": documentation[:1_024]}
    return _create_language_task(peft.get_peft_model(copy.deepcopy(model), config), stories[1_536:], held_out)


@cache
def _load_small_images(data_directory: Path) -> tuple[Tensor, Tensor]:
    images, _ = load_splits(str(data_directory / "cifar10"), ["train", "test"], ["img", "label"])
    pixels = torch.tensor(np.stack([np.asarray(image.convert("RGB").reduce(4)) for image in images["img"]]))
    return (pixels.flatten(1) / 255 - 0.47) / 0.25, torch.tensor(list(images["label"]))


def create_mlp_task(data_directory: Path, width: int = 128, label_noise: float = 0, has_norms: bool = False) -> Task:
    """CIFAR-10 at 8×8 pixels. `label_noise` of the training labels are random."""
    pixels, labels = _load_small_images(data_directory)
    noisy_labels = labels.where(torch.rand(len(labels)) >= label_noise, torch.randint(10, labels.shape))
    norm_class = nn.LayerNorm if has_norms else nn.Identity
    hidden = [layer for size in (192, width) for layer in (nn.Linear(size, width), norm_class(width), nn.ReLU())]
    model = nn.Sequential(*hidden, nn.Linear(width, 10))

    def compute_loss(batch_size: int) -> Tensor:
        indices = torch.randint(_TRAIN_IMAGE_COUNT, (batch_size,))
        return cross_entropy(model(pixels[indices]), noisy_labels[indices])

    held_out = slice(_TRAIN_IMAGE_COUNT, None)
    return Task(model, compute_loss, lambda: {"loss": cross_entropy(model(pixels[held_out]), labels[held_out])})


def _create_regression_task(model: nn.Module, sample: Callable[[int], tuple[Tensor, Tensor]]) -> Task:
    def compute_loss(batch_size: int) -> Tensor:
        inputs, targets = sample(batch_size)
        return mse_loss(model(inputs), targets)

    inputs, targets = sample(2_048)
    return Task(model, compute_loss, lambda: {"loss": mse_loss(model(inputs), targets)})


def create_sine_task(data_directory: Path, width: int = 16) -> Task:
    def sample(count: int) -> tuple[Tensor, Tensor]:
        return (inputs := 6 * torch.rand(count, 1) - 3), torch.sin(2 * inputs)

    layers = nn.Linear(1, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
    return _create_regression_task(nn.Sequential(*layers), sample)


def create_rank_one_task(data_directory: Path) -> Task:
    """A linear network with one output, so that each matrix's gradient has rank one at any batch size."""
    coefficients = torch.randn(128, 1) / 128**0.5

    def sample(count: int) -> tuple[Tensor, Tensor]:
        return (inputs := torch.randn(count, 128)), inputs @ coefficients + 0.5 * torch.randn(count, 1)

    return _create_regression_task(nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128), nn.Linear(128, 1)), sample)


class _Forecaster(nn.Module):
    def __init__(self, length: int, width: int = 16) -> None:
        super().__init__()
        self.input_projection, self.position_embedding = nn.Linear(1, width), nn.Embedding(length, width)
        self.encoder = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0.0, batch_first=True)
        self.head = nn.Linear(width, 1)

    def forward(self, series: Tensor) -> Tensor:
        return self.head(self.encoder(self.input_projection(series[..., None]) + self.position_embedding.weight)[:, -1])


def create_forecast_task(data_directory: Path, length: int = 24) -> Task:
    """A Transformer of width 16 predicts the next value of a noisy sine of random period and phase."""

    def sample(count: int) -> tuple[Tensor, Tensor]:
        angles = (0.3 + torch.rand(count, 1)) * torch.arange(length + 1) + math.tau * torch.rand(count, 1)
        series = angles.sin() + 0.1 * torch.randn(count, length + 1)
        return series[:, :-1], series[:, -1:]

    return _create_regression_task(_Forecaster(length), sample)
