"""The renderings of a step. Each takes the plain data of `Explanation.to_dict()`."""
