"""Checkpoints of the programs that the published models came with."""
