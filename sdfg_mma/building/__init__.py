"""From an expanded graph to a host library and one module for each kernel, each built once."""
