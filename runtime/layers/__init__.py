"""Mixers and feed-forwards, each written once over `Operations`."""
