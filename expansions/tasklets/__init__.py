"""Running the tasklets that were fused, on the values that a thread holds."""
