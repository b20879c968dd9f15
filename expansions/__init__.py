"""Writing graphs: a kernel is a scheduler, a pipeline, an accumulator and an epilogue, over a builder."""
