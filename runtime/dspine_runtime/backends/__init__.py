"""Ways to run the drafter's two graphs."""
