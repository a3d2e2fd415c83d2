"""`jit(cuda_graphs=True)`: each compiled forward and backward is captured when it recurs, and replayed."""
