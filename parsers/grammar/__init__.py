"""Lark grammars for llguidance, generated from the format data and from JSON Schemas."""
