"""Looking inside a program: its attributes, closures, buffers and autograd graphs."""
