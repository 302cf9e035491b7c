"""The time per generated token under transformers' tensor parallelism, on Gloo and on pyc10d.

    pyc10d run -n 2 bench/generation.py
    pyc10d run -n 2 bench/generation.py --model NAME_OR_FOLDER

Each backend has its own copy of one model. They take turns, so that a change in the machine's load
falls on both. A turn's time is that of the slowest rank.
"""

import argparse
import importlib
import importlib.util
import statistics
import sys
import tempfile
import time
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

BACKENDS = ("gloo", "pyc10d")
PROMPT = torch.arange(10, 18)[None]
# 5.3 million random weights. Their values make no difference to the time.
SMALL_LLAMA = {
    "vocab_size": 4096,
    "hidden_size": 256,
    "intermediate_size": 704,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
}


def load(name: str | None) -> list[Any]:
    transformers = importlib.import_module("transformers")
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        if name is None:
            torch.manual_seed(0)
            whole = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL_LLAMA))
            whole.config.save_pretrained(folder)  # the model's own method writes on rank 0 alone
            torch.save(whole.state_dict(), f"{folder}/pytorch_model.bin")
        return [
            transformers.AutoModelForCausalLM.from_pretrained(
                name or folder,
                dtype=torch.float32,
                tp_plan="auto",
                device_mesh=DeviceMesh.from_group(
                    dist.new_group(backend=backend), "cpu", mesh_dim_names=(backend,)
                ),
            )
            for backend in BACKENDS
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description="Time token generation on Gloo and on pyc10d.")
    parser.add_argument("--model", help="a causal language model; else a small random Llama")
    parser.add_argument("--tokens", type=int, default=32, help="to generate in each turn")
    parser.add_argument("--turns", type=int, default=5, help="for each backend, after a warm-up")
    arguments = parser.parse_args()
    if min(arguments.tokens, arguments.turns) < 1:
        parser.error("--tokens and --turns must be at least 1")
    if not importlib.util.find_spec("transformers"):
        parser.error("this needs transformers; run: pip install transformers accelerate")

    dist.init_process_group("pyc10d", init_method="pyc10d://")
    torch.set_num_threads(1)
    models, count = load(arguments.model), arguments.tokens
    seconds, texts = torch.zeros(arguments.turns + 1, len(BACKENDS)), set()
    for turn in range(len(seconds)):
        for side, model in enumerate(models):
            dist.barrier()
            start = time.perf_counter()
            tokens = model.generate(
                PROMPT, min_new_tokens=count, max_new_tokens=count, do_sample=False
            )
            seconds[turn, side] = time.perf_counter() - start
            texts.add(tuple(tokens[0].tolist()))
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    if len(texts) > 1:
        sys.exit(f"the tokens differ: {texts}")
    if dist.get_rank() == 0:
        gloo, ours = (1e3 * statistics.median(side) / count for side in seconds[1:].T.tolist())
        print(f"per token: gloo {gloo:.2f} ms, pyc10d {ours:.2f} ms, ratio {gloo / ours:.2f}")
        print("the tokens agree")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
