"""Nested containers, random number generators, weights and modes."""
