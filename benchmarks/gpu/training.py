"""Text that is on every machine, and a silent Trainer to time on it."""

import contextlib
import io
import sysconfig
import tempfile
from functools import cache
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

from ..timing import get_synchronized_time

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@cache
def load_python_sources(character_count: int, vocab_size: int, context_length: int) -> list[dict]:
    """Shuffled rows of tokens, from Python's standard library and then from torch and transformers."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    paths += [path for package in (torch, transformers) for path in sorted(Path(package.__file__).parent.rglob("*.py"))]
    texts, remaining = [], character_count
    for path in paths:
        texts.append(path.read_text("utf-8", "replace")[: min(remaining, 100_000)])
        if not (remaining := remaining - len(texts[-1])):
            break
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=vocab_size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts[::4], trainer)
    tokens = torch.tensor([token for encoded in tokenizer.encode_batch(texts) for token in encoded.ids])
    rows = tokens[: len(tokens) // context_length * context_length].view(-1, context_length)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in rows[order]]


def create_llama(vocab_size: int, width: int, layer_count: int, **overrides) -> LlamaForCausalLM:
    sizes = {"intermediate_size": 3 * width, "num_attention_heads": max(1, width // 64)} | overrides
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return LlamaForCausalLM(
            LlamaConfig(vocab_size=vocab_size, hidden_size=width, num_hidden_layers=layer_count, **sizes)
        )


class TimingCallback(TrainerCallback):
    def __init__(self, first_timed_step: int):
        self.first_timed_step = first_timed_step

    def on_step_begin(self, args, state, control, **context):
        if state.global_step == 0:
            self.train_start = get_synchronized_time()
        if state.global_step + 1 == self.first_timed_step:
            self.timed_start = get_synchronized_time()

    def on_train_end(self, args, state, control, **context):
        self.end = get_synchronized_time()


def run_trainer(
    model, rows: list[dict], eval_sets: list[list[dict]], optimizer=None, first_timed_step: int = 1, **settings
) -> dict:
    """The seconds before and from `first_timed_step`, and the final loss on each of `eval_sets`."""
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_strategy": "no"}
    with tempfile.TemporaryDirectory() as output_directory, contextlib.redirect_stdout(io.StringIO()):
        is_cuda, timer = DEVICE == "cuda", TimingCallback(first_timed_step)
        args = TrainingArguments(output_directory, bf16=is_cuda, dataloader_pin_memory=is_cuda, **quiet, **settings)
        trainer = Trainer(model, args, train_dataset=rows, optimizers=(optimizer, None), callbacks=[timer])
        trainer.train()
        losses = [round(trainer.evaluate(eval_set)["eval_loss"], 4) for eval_set in eval_sets]
    # Accelerate's autocast wrapper would otherwise nest once more for each Trainer that prepares this model.
    trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    seconds = {"seconds": timer.end - timer.timed_start, "untimed seconds": timer.timed_start - timer.train_start}
    return {name: round(value, 3) for name, value in seconds.items()} | {"losses": losses}
