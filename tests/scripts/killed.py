"""Train, and send SIGKILL to this process at a random step: during the update, or for odd seeds during a save."""

import os
import random
import signal
import sys

import torch
from helpers import create_arguments, create_llama, create_sequences

from hf_specprec import SpecPrecTrainer
from hf_specprec.optim.adamw import AdamWGroup

output_directory, seed = sys.argv[1], int(sys.argv[2])
kill_step = random.Random(seed).randint(5, 35)
args = create_arguments(output_directory, max_steps=40, save_strategy="steps", save_steps=3)
trainer = SpecPrecTrainer(create_llama(), args, train_dataset=create_sequences())
target, name = (torch, "save") if seed % 2 else (AdamWGroup, "step_")
original_function = getattr(target, name)


def call_and_kill(*call_args):
    original_function(*call_args)
    if trainer.state.global_step >= kill_step:
        os.kill(os.getpid(), signal.SIGKILL)


setattr(target, name, call_and_kill)
trainer.train()
