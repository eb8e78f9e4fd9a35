"""The engine: sequences, KV pages, planning a step, drafting, and the process that runs them."""
