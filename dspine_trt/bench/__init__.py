"""`dspine bench`: every mode and a peer, timed in turn on the same prompts."""
