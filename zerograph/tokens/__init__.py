"""`padding_free` and `prefix_sharing`: which tokens of a batch each block computes."""
