"""Compare AdamW and SpecPrec on text bundled with Python: its documentation topics and standard library sources.

Both use the same model, batches and learning rate, which is the best for AdamW among the powers of two times 1e-3.
"""

import argparse
import sysconfig
import time
from pathlib import Path
from pydoc_data.topics import topics

import datasets
from common import TRAINING_DEFAULTS, select_first_rows
from matplotlib.figure import Figure
from tinystories import RecipeArguments, build_model, pack_sequences, train_tokenizer
from transformers import ProgressCallback, set_seed

from hf_specprec import SpecPrecTrainer, SpecPrecTrainingArguments

MODEL_ARGUMENTS = RecipeArguments(vocab_size=1_024, context=64, width=128, layers=2)
OPTIMIZERS = {"AdamW": "adamw_torch_fused", "SpecPrec": "specprec"}


class QuietProgressCallback(ProgressCallback):
    """A progress bar without a log line for each evaluation."""

    def on_log(self, *args, **kwargs) -> None:
        pass


def load_python_corpus() -> datasets.DatasetDict:
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    documents = sorted(set(topics.values())) + [path.read_text("utf-8", "replace")[:12_000] for path in sources]
    passages = [text[start : start + 2_000] for text in documents for start in range(0, len(text), 2_000)]
    return datasets.Dataset.from_dict({"text": passages}).train_test_split(test_size=0.05, seed=0)


def train_model(optim: str, tokenizer, splits: dict, options: argparse.Namespace) -> tuple[dict[int, float], float]:
    """Return the validation loss at each evaluation step, and the training time in seconds."""
    set_seed(0)
    args = SpecPrecTrainingArguments(
        options.output_dir,
        optim=optim,
        learning_rate=options.learning_rate,
        max_steps=options.max_steps,
        per_device_train_batch_size=16,
        per_device_eval_batch_size=64,
        eval_strategy="steps",
        eval_steps=max(1, options.max_steps // 10),
        save_strategy="no",
        dataloader_pin_memory=False,
        **TRAINING_DEFAULTS,
    )
    trainer = SpecPrecTrainer(build_model(MODEL_ARGUMENTS, tokenizer), args, **splits)
    trainer.remove_callback(ProgressCallback)
    trainer.add_callback(QuietProgressCallback)
    start_time = time.perf_counter()
    trainer.train()
    eval_losses = {record["step"]: record["eval_loss"] for record in trainer.state.log_history if "eval_loss" in record}
    return eval_losses, time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", default="runs/quickstart")
    parser.add_argument("--max_steps", type=int, default=300)
    parser.add_argument("--learning_rate", type=float, default=2e-3)
    options = parser.parse_args()

    corpus = load_python_corpus()
    tokenizer = train_tokenizer(corpus["train"], MODEL_ARGUMENTS.vocab_size)
    splits = {
        "train_dataset": pack_sequences(corpus["train"], tokenizer, MODEL_ARGUMENTS.context),
        "eval_dataset": select_first_rows(pack_sequences(corpus["test"], tokenizer, MODEL_ARGUMENTS.context), 256),
    }
    results = {name: train_model(optim, tokenizer, splits, options) for name, optim in OPTIMIZERS.items()}

    print(f"\nValidation loss at learning rate {options.learning_rate:g}")
    print(f"{'step':>8}" + "".join(f"{name:>10}" for name in results))
    for step in results["AdamW"][0]:
        print(f"{step:>8}" + "".join(f"{eval_losses[step]:>10.3f}" for eval_losses, _ in results.values()))
    print(f"{'seconds':>8}" + "".join(f"{seconds:>10.0f}" for _, seconds in results.values()))

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "step", "ylabel": "validation loss"})
    for name, (eval_losses, _) in results.items():
        axes.plot(list(eval_losses), list(eval_losses.values()), marker="o", label=name)
    axes.legend()
    figure.savefig(plot_path := Path(options.output_dir) / "loss.png")
    print(f"Plot: {plot_path}")


if __name__ == "__main__":
    main()
