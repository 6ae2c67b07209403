"""Rows that a graph makes uneven, and each operation's case for them."""

from sparselap.sparsity.annex import both, entry_cases, hub_cases

__all__ = ["both", "entry_cases", "hub_cases"]
