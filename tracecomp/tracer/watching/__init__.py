"""The Python half of the tracer: what a call reads and stores, as a prologue and an epilogue."""
