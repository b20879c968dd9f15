"""Symbols, containers, control flow, typed blocks and the launch. Nothing here knows what is being computed."""
