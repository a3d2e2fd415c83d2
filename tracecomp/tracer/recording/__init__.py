"""The torch half of the tracer: the operators that a call runs, as a trace."""
