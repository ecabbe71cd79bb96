"""The Transformers backend, which runs a family that has no tuned model through Transformers' own modules.

Only `config.py` may be imported at start-up, since the other files import Transformers.
"""
