"""Schedulers decide which work a thread block does next."""
