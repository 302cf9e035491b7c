"""transformers splits a tiny random Llama over the ranks. Nothing here names pyc10d.

pyc10d run -n 2 --replace-gloo examples/frameworks/with_tensor_parallelism.py
"""

import tempfile

import torch
import transformers

torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4
)
with tempfile.TemporaryDirectory() as folder:
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, tp_plan="auto")
    tokens = model.generate(torch.tensor([[5, 6, 7]]), min_new_tokens=12, max_new_tokens=12)
print(f"result: tokens {tokens[0].tolist()}")
torch.distributed.destroy_process_group()
