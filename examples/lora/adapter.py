"""Teaches a pretrained language model a style, through a LoRA adapter."""

import json
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "distilbert/distilgpt2"
MAX_TOKENS = 128


def model(rank, base=BASE):
    # GPT-2 stores its matrices transposed.
    adapter = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, fan_in_fan_out=True)
    return get_peft_model(AutoModelForCausalLM.from_pretrained(base), adapter)


def data(base=BASE, **files):
    """`files` are those of `train` and `validation` that the config names."""
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def collate(texts):
        ended = [text + tokenizer.eos_token for text in texts]
        options = {"padding": True, "truncation": True, "max_length": MAX_TOKENS}
        batch = dict(tokenizer(ended, return_tensors="pt", **options))
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return batch

    return {**{split: read(path) for split, path in files.items()}, "collate": collate}


def read(path):
    """Each line is an object with a `text`."""
    with Path(path).open(encoding="utf-8-sig") as file:
        return [json.loads(line)["text"] for line in file if line.strip()]
