"""A loop with accelerate fits a line. Nothing here names pyc10d.

pyc10d run -n 2 --replace-gloo examples/frameworks/with_accelerate.py
"""

import accelerate
import torch
from torch.utils.data import DataLoader, TensorDataset

accelerator = accelerate.Accelerator(cpu=True)
torch.manual_seed(0)
inputs, line = torch.randn(64, 4), torch.nn.Linear(4, 1)
model, optimizer, data = accelerator.prepare(
    line,
    torch.optim.SGD(line.parameters(), lr=0.1),
    DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=8),
)
for _ in range(4):
    for x, y in data:
        optimizer.zero_grad()
        accelerator.backward(loss := torch.nn.functional.mse_loss(model(x), y))
        optimizer.step()
weights = sum(each.sum().item() for each in model.parameters())
print(f"result: loss {accelerator.reduce(loss.detach(), 'mean'):.5f}, weights {weights:.5f}")
accelerator.end_training()
