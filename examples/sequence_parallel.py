"""Split each sequence over two ranks, and shard an unmodified Llama over all ranks.

torchrun --nproc-per-node 4 --master-addr 127.0.0.1 examples/sequence_parallel.py
"""

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import zerograph

GROUP_SIZE, VOCABULARY, LENGTH = 2, 32, 64

device = "cuda" if torch.cuda.is_available() else "cpu"
dist.init_process_group("nccl" if device == "cuda" else "gloo")
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes))
zerograph.compile(model, zerograph.Config(stage=3, sequence_parallel_size=GROUP_SIZE))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

# The ranks of a group draw the same batches, and each gives the model all of a batch.
generator = torch.Generator().manual_seed(dist.get_rank() // GROUP_SIZE)
for step in range(1, 11):
    starts = torch.randint(VOCABULARY, (4, 1), generator=generator)
    ids = ((starts + torch.arange(LENGTH)) % VOCABULARY).to(device)
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step:2}  loss {loss.item():.3f}", flush=True)
dist.destroy_process_group()
