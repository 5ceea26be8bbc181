"""Fine-tune a chat model with LoRA, scoring only its answers.

    python docs/examples/lora.py [--data pairs.jsonl] [--keep 0.5]

Each line of the file is {"prompt": ..., "answer": ...}. Without one, the model learns to say what
a function of Python's standard library does, in the words of its docstring. It needs `peft`.
"""

import argparse
import importlib
import inspect
import json
import random
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from hookfit import evaluate, fit
from hookfit_distill import AdapterOff, Distill
from hookfit_recipes import Clip, Rollback
from hookfit_schedulers import WarmupStableDecay


def docstring_pairs() -> list[dict[str, str]]:
    pairs = []
    for module in map(importlib.import_module, ("math", "operator", "os", "shutil", "statistics")):
        for name, function in inspect.getmembers(module, inspect.isroutine):
            line = (inspect.getdoc(function) or "").partition("\n")[0]
            if name[0] != "_" and line.endswith(".") and not line.startswith("Same as"):
                pairs.append({"prompt": f"What does {module.__name__}.{name} do?", "answer": line})
    return pairs


def read_pairs(path: Path | None) -> list[dict[str, str]]:
    if path is None:
        return docstring_pairs()
    try:
        lines = filter(str.strip, path.read_text(encoding="utf-8").split("\n"))
        pairs = [{key: json.loads(line)[key] for key in ("prompt", "answer")} for line in lines]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SystemExit(f"{path} must be JSON lines with prompt and answer: {error!r}") from None
    if len(pairs) < 10:
        raise SystemExit(f"{path} has {len(pairs)} pairs. Name a file with 10 or more.")
    return pairs


def prompt_tokens(tokenizer, prompt: str) -> list[int]:
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": prompt}]
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    return tokenizer(text, add_special_tokens=False)["input_ids"]


def encode(tokenizer, pair: dict[str, str]) -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens, and the labels. A label of -100 is not scored."""
    prompt = prompt_tokens(tokenizer, pair["prompt"])
    answer = tokenizer(pair["answer"], add_special_tokens=False)["input_ids"]
    answer.append(tokenizer.eos_token_id)
    return torch.tensor(prompt + answer), torch.tensor([-100] * len(prompt) + answer)


def pad(samples: list[tuple[torch.Tensor, torch.Tensor]]) -> dict[str, torch.Tensor]:
    tokens, labels = (pad_sequence(each, True, -100) for each in zip(*samples, strict=True))
    mask = (tokens != -100).long()
    return {"input_ids": tokens * mask, "attention_mask": mask, "labels": labels}


def reply(model, tokenizer, prompt: str) -> str:
    tokens = torch.tensor([prompt_tokens(tokenizer, prompt)], device=model.device)
    mask = torch.ones_like(tokens)
    generated = model.generate(tokens, attention_mask=mask, max_new_tokens=24, do_sample=False)
    return tokenizer.decode(generated[0, tokens.shape[1] :], skip_special_tokens=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/lora"))
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--keep", type=float, default=0, help="how close to stay to the base, 0-1")
    arguments = parser.parse_args()

    pairs = read_pairs(arguments.data)
    random.Random(0).shuffle(pairs)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    samples, held_out = [encode(tokenizer, pair) for pair in pairs], len(pairs) // 10
    train = DataLoader(samples[held_out:], batch_size=4, shuffle=True, collate_fn=pad)
    val = DataLoader(samples[:held_out], batch_size=8, collate_fn=pad)

    def base() -> torch.nn.Module:
        return AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)

    torch.manual_seed(0)
    model = get_peft_model(base(), LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    model.print_trainable_parameters()
    before = evaluate(model, val, device="auto")["loss"]
    question = pairs[0]["prompt"]
    print(f"{question}\nBefore: {reply(model, tokenizer, question)}")

    plugins = [WarmupStableDecay(warmup=0.1, decay=0.3), Clip(1.0), Rollback()]
    if arguments.keep:  # The same model, with its adapter off, is the teacher.
        plugins.append(Distill(AdapterOff(), temperature=1.0, alpha=arguments.keep))
    state = fit(
        model.train(),
        train,
        val=val,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=arguments.lr),
        steps=arguments.steps,
        plugins=plugins,
        device="auto",
    )
    print(f"After: {reply(model.eval(), tokenizer, question)}")
    print(
        f"Loss on {held_out} held-out answers: {before:.3f} -> {state.history[-1]['val/loss']:.3f}"
    )

    model.save_pretrained(arguments.out)  # Only the adapter.
    loaded = PeftModel.from_pretrained(base(), arguments.out)
    print(f"Loaded from {arguments.out}: {evaluate(loaded, val, device='auto')['loss']:.3f}")


if __name__ == "__main__":
    main()
