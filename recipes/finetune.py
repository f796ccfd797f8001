"""Fine-tune a causal language model on your own text, with LoRA or in full.

python recipes/finetune.py --dataset_name notes.txt
accelerate launch recipes/finetune.py --dataset_name data.jsonl --model_name_or_path NAME --method full
"""

from dataclasses import dataclass, field

import peft
import torch
from command_line import parse_arguments
from delimited_text import Quoting
from inputs import check_sequences, load_texts
from plain_text import TextUnit
from tinystories import pack_sequences
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, default_data_collator, set_seed

_METHOD_DEFAULTS = {
    "output_dir": "runs/finetune",
    "num_train_epochs": 1,
    "per_device_train_batch_size": 4,
    "per_device_eval_batch_size": 4,
    "weight_decay": 0.0,
    "logging_steps": 10,
    "bf16": torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False),
}
METHODS = {"lora": _METHOD_DEFAULTS | {"learning_rate": 2e-4}, "full": _METHOD_DEFAULTS | {"learning_rate": 2e-5}}


@dataclass
class RecipeArguments:
    dataset_name: str = field(metadata={"help": "A text, CSV, JSON or Parquet file, a directory, or a Hub dataset."})
    method: str = field(default="lora", metadata={"choices": list(METHODS), "help": "Sets the default learning rate."})
    model_name_or_path: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text_column: str = "text"
    text_unit: TextUnit = field(default="auto", metadata={"help": "What one text is in a .txt file."})
    quoting: Quoting = field(default="auto", metadata={"help": "Whether CSV and TSV fields can be quoted."})
    max_train_samples: int | None = None
    max_eval_samples: int | None = 1_000
    context: int = field(default=256, metadata={"help": "Tokens in a training sequence."})
    lora_rank: int = 16


def main() -> None:
    recipe, args = parse_arguments(RecipeArguments, METHODS, "method")
    with args.main_process_first(desc="Preparing the data"):
        max_row_counts = recipe.max_train_samples, recipe.max_eval_samples
        texts = load_texts(recipe.dataset_name, recipe.text_column, max_row_counts, recipe.quoting, recipe.text_unit)
        tokenizer = AutoTokenizer.from_pretrained(recipe.model_name_or_path)
        train, validation = (pack_sequences(split, tokenizer, recipe.context) for split in texts)
        check_sequences([train, validation], recipe.context)

    set_seed(args.seed)
    model = AutoModelForCausalLM.from_pretrained(
        recipe.model_name_or_path, dtype=torch.bfloat16 if args.bf16 else torch.float32
    )
    if recipe.method == "lora":
        lora_options = {"r": recipe.lora_rank, "lora_alpha": 2 * recipe.lora_rank}
        model = peft.get_peft_model(
            model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **lora_options)
        )
    trainer = Trainer(model, args, default_data_collator, train, validation, processing_class=tokenizer)
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()
    metrics = trainer.evaluate()
    trainer.log_metrics("eval", metrics)
    trainer.save_metrics("eval", metrics)


if __name__ == "__main__":
    main()
