"""The Triton kernel of each operator. `Operator` states what a module here provides."""
