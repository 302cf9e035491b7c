"""Hugging Face's Trainer teaches a tiny GPT-2 to count. Nothing here names pyc10d.

pyc10d run -n 2 --replace-gloo examples/frameworks/with_trainer.py
"""

import tempfile

import torch
import transformers

with tempfile.TemporaryDirectory() as folder:
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=30,
        learning_rate=0.02,
        save_strategy="no",
        report_to="none",
    )
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(
            vocab_size=10,
            n_positions=8,
            n_embd=16,
            n_layer=1,
            n_head=2,
            bos_token_id=0,
            eos_token_id=0,
        )
    )
    rows = (torch.arange(40)[:, None] + torch.arange(8)) % 10
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
    trainer.train()
    weights = sum(each.sum().item() for each in model.parameters())
    print(f"result: loss {trainer.evaluate()['eval_loss']:.5f}, weights {weights:.5f}")
