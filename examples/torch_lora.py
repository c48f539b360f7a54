"""Fine-tunes a pretrained Hugging Face language model with LoRA. Only the adapters travel between the workers.

Only the lines with `heteps` or `strategy` differ from a script for one machine. It needs the extra heteps[lora]. With
no file it learns the text of Python's language reference, which comes with Python.

heteps run --workers 2 examples/torch_lora.py [--model NAME_OR_FOLDER] [TEXT_FILE...]
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import heteps.torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files", type=Path, nargs="*", help="in UTF-8")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--length", type=int, default=64, help="tokens of an example")
arguments = parser.parse_args()

texts = [path.read_text(encoding="utf-8-sig") for path in arguments.files] or dict.fromkeys(topics.values())
tokens = AutoTokenizer.from_pretrained(arguments.model)("\n".join(texts), verbose=False)["input_ids"]
if len(tokens) < 10 * arguments.length:
    parser.error(f"the text has {len(tokens)} tokens, and at least {10 * arguments.length} are needed")
examples = torch.tensor(tokens).unfold(0, arguments.length, arguments.length)
train, held_out = examples[len(examples) // 10 :], examples[: len(examples) // 10]

strategy = heteps.torch.Strategy()
device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
pretrained = AutoModelForCausalLM.from_pretrained(arguments.model)
model = get_peft_model(pretrained, LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
loader = DataLoader(TensorDataset(train), batch_size=4, shuffle=True)
steps = arguments.epochs * len(loader)
scheduler = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
model, optimizer, loader, scheduler = strategy.prepare(model, optimizer, loader, scheduler)

model.train()
for _ in range(arguments.epochs):
    for (batch,) in loader:
        loss = model(input_ids=batch.to(device), labels=batch.to(device)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        strategy.mean("loss", loss)  # optional: for the progress bar and the report


@torch.no_grad()
def perplexity() -> float:
    losses = [len(part) * float(model(input_ids=part, labels=part).loss) for part in held_out.to(device).split(8)]
    return math.exp(math.fsum(losses) / len(held_out))


if strategy.is_chief:
    model.eval()
    with model.disable_adapter():
        before = perplexity()
    model.save_pretrained("adapter")
    print(f"Held-out perplexity {before:.1f} before, and {perplexity():.1f} after. Saved the folder adapter.")
