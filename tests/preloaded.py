"""What the ranks' parent imports, so that each of them need not."""

import gc

import torch._dynamo  # noqa: F401

import tests.hf.test_transformers

tests.hf.test_transformers.build("llama")
# A full collection would go through all of this each time.
gc.freeze()
