"""The mathematics in PyTorch: batched tensors in, tensors out, with no knowledge of models, groups or ranks.

A batch of matrices is shaped (count, rows, columns), and one value per matrix (count, 1, 1).
"""
