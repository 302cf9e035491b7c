"""DeepSpeed's ZeRO, at stage 2, fits a line. Nothing here names pyc10d.

DS_ACCELERATOR=cpu pyc10d run -n 2 --replace-gloo examples/frameworks/with_deepspeed.py
"""

import deepspeed
import torch

torch.manual_seed(0)
line = torch.nn.Linear(4, 1)
engine, *_ = deepspeed.initialize(
    model=line,
    optimizer=torch.optim.Adam(line.parameters(), lr=0.1),
    config={"train_micro_batch_size_per_gpu": 8, "zero_optimization": {"stage": 2}},
)
torch.manual_seed(engine.global_rank)
for x in torch.randn(60, 8, 4):
    engine.backward(loss := torch.nn.functional.mse_loss(engine(x), x.sum(1, keepdim=True)))
    engine.step()
torch.distributed.all_reduce(total := loss.detach())
weights = sum(each.sum().item() for each in line.parameters())
print(f"result: loss {total / engine.world_size:.5f}, weights {weights:.5f}")
torch.distributed.destroy_process_group()
