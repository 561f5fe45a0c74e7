"""The one graph type, what is known of each op, the memory model and the interpreter."""
