"""Quantised safetensors: what their configs say, and how their tensors become packed matrices."""
