"""The time per generated token under transformers' tensor parallelism, on Gloo and on pyc10d.

    python bench/generation.py
    python bench/generation.py --model NAME_OR_FOLDER --ranks 4

transformers uses the default group, so this starts one job plainly and one with --replace-gloo.
"""

import argparse
import importlib
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

# 5.3 million random weights. Their values make no difference to the time.
SMALL_LLAMA = {
    "vocab_size": 4096,
    "hidden_size": 256,
    "intermediate_size": 704,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
}


def generate(arguments: argparse.Namespace) -> None:
    """On each rank."""
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        if arguments.model is None:
            config = transformers.LlamaConfig(**SMALL_LLAMA)
            transformers.LlamaForCausalLM(config).save_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            arguments.model or folder, dtype=torch.float32, tp_plan="auto"
        )
    prompt, count, seconds = torch.arange(10, 18)[None], arguments.tokens, []
    for _ in range(1 + arguments.turns):
        start = time.perf_counter()
        tokens = model.generate(prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False)
        seconds.append(time.perf_counter() - start)
    if torch.distributed.get_rank() == 0:
        print("result", json.dumps([1e3 * statistics.median(seconds[1:]) / count, tokens.tolist()]))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def run_job(ranks: int, *flags: str) -> Any:
    launcher = [sys.executable, "-m", "pyc10d", "run", "-n", str(ranks), *flags]
    done = subprocess.run(
        [*launcher, __file__, "--as-rank", *sys.argv[1:]],
        env=os.environ | {"PYC10D_REPLACE_GLOO": "0"},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.rpartition("result ")[2].splitlines()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description="Time token generation on Gloo and on pyc10d.")
    parser.add_argument("--model", help="a causal language model; else a small random Llama")
    parser.add_argument("--ranks", type=int, default=2, help="it must divide the model's heads")
    parser.add_argument("--tokens", type=int, default=32, help="to generate in each turn")
    parser.add_argument("--turns", type=int, default=5, help="to time, after a warm-up")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if min(arguments.tokens, arguments.turns) < 1 or arguments.ranks < 2:
        parser.error("--tokens and --turns must be at least 1, and --ranks at least 2")
    if not importlib.util.find_spec("transformers"):
        parser.error("this needs transformers; run: pip install transformers accelerate")
    if arguments.as_rank:
        generate(arguments)
        return
    gloo, expected = run_job(arguments.ranks)
    ours, tokens = run_job(arguments.ranks, "--replace-gloo")
    print(f"per token: gloo {gloo:.2f} ms, pyc10d {ours:.2f} ms, ratio {gloo / ours:.2f}")
    if tokens != expected:
        sys.exit(f"the tokens differ: {expected} on Gloo, and {tokens} on pyc10d")
    print("the tokens agree")


if __name__ == "__main__":
    main()
