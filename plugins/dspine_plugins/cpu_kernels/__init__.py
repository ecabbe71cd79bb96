"""Numba kernels for the operators in which a CPU spends its time. Their arithmetic is float32.

Each kernel adds its terms in one fixed order. So a token's result has the same bits whichever other tokens are in the
pass, and whether its ancestors are in the KV cache or in its tree.
"""
