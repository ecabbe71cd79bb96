"""Checkpoints, models, paged caches, the scheduler, the round and the draft backends."""
