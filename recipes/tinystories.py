"""Train a BPE tokenizer and a small Llama on TinyStories.

python recipes/tinystories.py                      # about five minutes on two cores
accelerate launch recipes/tinystories.py --size gpu
python recipes/tinystories.py --optim adamw_torch_fused --output_dir runs/adamw
"""

import math
from dataclasses import dataclass, field

import datasets
from command_line import parse_arguments
from common import select_first_rows
from delimited_text import Quoting
from inputs import check_sequences, load_texts
from model_card import write_model_card
from plain_text import TextUnit
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, default_data_collator, set_seed

from hf_specprec import SpecPrecTrainer

HUB_DATASET = "roneneldan/TinyStories"
CREDIT = "TinyStories, by Ronen Eldan and Yuanzhi Li (CDLA-Sharing-1.0)."
EOS_TOKEN = "<|endoftext|>"

SIZES = {
    "cpu": {
        "output_dir": "runs/tinystories",
        "max_train_samples": 25_000,
        "max_eval_samples": 1_000,
        "per_device_train_batch_size": 16,
        "per_device_eval_batch_size": 16,
        "learning_rate": 2e-3,
        "max_steps": 1_400,
        "logging_steps": 100,
    },
    "gpu": {
        "output_dir": "runs/tinystories",
        "width": 512,
        "layers": 8,
        "context": 512,
        "vocab_size": 8_192,
        "per_device_train_batch_size": 64,
        "per_device_eval_batch_size": 64,
        "learning_rate": 1e-3,
        "max_steps": 10_000,
        "logging_steps": 100,
        "bf16": True,
    },
}


@dataclass
class RecipeArguments:
    size: str = field(default="cpu", metadata={"choices": list(SIZES), "help": "Sets the other flags' defaults."})
    dataset_name: str = field(default=HUB_DATASET, metadata={"help": "A file, a directory or a Hub dataset."})
    text_column: str = "text"
    text_unit: TextUnit = field(default="auto", metadata={"help": "What one text is in a .txt file."})
    quoting: Quoting = field(default="auto", metadata={"help": "Whether CSV and TSV fields can be quoted."})
    max_train_samples: int | None = None
    max_eval_samples: int | None = None
    vocab_size: int = 2_048
    context: int = field(default=128, metadata={"help": "Tokens in a training sequence."})
    width: int = field(default=128, metadata={"help": "A multiple of 32, the size of an attention head."})
    layers: int = 3
    prompt: str = "Once upon a time"


def train_tokenizer(texts: datasets.Dataset, vocab_size: int) -> PreTrainedTokenizerFast:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=vocab_size, special_tokens=[EOS_TOKEN], initial_alphabet=alphabet)
    tokenizer.train_from_iterator((batch["text"] for batch in select_first_rows(texts, 200_000).iter(1_000)), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=EOS_TOKEN, eos_token=EOS_TOKEN)


def pack_sequences(texts: datasets.Dataset, tokenizer, context: int) -> datasets.Dataset:
    """Concatenate the tokenized texts and split them into sequences of `context` tokens."""

    def pack_batch(batch: dict) -> dict:
        token_ids = [token for ids in tokenizer(batch["text"])["input_ids"] for token in (*ids, tokenizer.eos_token_id)]
        sequences = [token_ids[start : start + context] for start in range(0, len(token_ids) - context + 1, context)]
        return {"input_ids": sequences, "labels": sequences}

    return texts.map(pack_batch, batched=True, remove_columns=texts.column_names, desc="Tokenizing")


def build_model(recipe: RecipeArguments, tokenizer) -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=recipe.width,
        intermediate_size=3 * recipe.width,
        num_hidden_layers=recipe.layers,
        num_attention_heads=recipe.width // 32,
        max_position_embeddings=recipe.context,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    return LlamaForCausalLM(config)


def main() -> None:
    recipe, args = parse_arguments(RecipeArguments, SIZES)
    with args.main_process_first(desc="Preparing the data"):
        max_row_counts = recipe.max_train_samples, recipe.max_eval_samples
        train, validation = load_texts(
            recipe.dataset_name, recipe.text_column, max_row_counts, recipe.quoting, recipe.text_unit
        )
        tokenizer = train_tokenizer(train, recipe.vocab_size)
        train, validation = (
            pack_sequences(train, tokenizer, recipe.context),
            pack_sequences(validation, tokenizer, recipe.context),
        )
        check_sequences([train, validation], recipe.context)

    set_seed(args.seed)
    model = build_model(recipe, tokenizer)
    data_arguments = {"train_dataset": train, "eval_dataset": validation, "data_collator": default_data_collator}
    trainer = SpecPrecTrainer(model, args, processing_class=tokenizer, **data_arguments)
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()

    metrics = trainer.evaluate()
    metrics["eval_perplexity"] = math.exp(metrics["eval_loss"])
    trainer.log_metrics("eval", metrics)
    trainer.save_metrics("eval", metrics)

    # Every rank generates, because a sharded model needs all ranks in each forward pass.
    prompt = tokenizer(recipe.prompt, return_tensors="pt", return_token_type_ids=False).to(args.device)
    generated_ids = trainer.model.generate(
        **prompt,
        max_length=recipe.context,
        do_sample=True,
        temperature=0.7,
        use_cache=True,
        pad_token_id=tokenizer.eos_token_id,
    )
    if trainer.is_world_process_zero():
        print(f"\nSample story:\n{tokenizer.decode(generated_ids[0], skip_special_tokens=True)}")
        write_model_card(
            trainer,
            title="TinyStories",
            task="text-generation",
            hub_dataset=HUB_DATASET,
            dataset_name=recipe.dataset_name,
            credit=CREDIT,
            metrics={"loss": metrics["eval_loss"], "perplexity": metrics["eval_perplexity"]},
        )


if __name__ == "__main__":
    main()
