"""Replays a model's calls from CUDA graphs. docs/architecture.md describes the parts."""
