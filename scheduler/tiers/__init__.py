"""The tiers below the device's cache: host memory and disk.

Each holds entries under names that are digests of all that their bytes depend on (`names`). They
know nothing of the tree of pages. Host memory takes what the device evicts. The disk takes pages as
soon as they are computed, so that a crash finds them there (`saving`). They come back into a
sequence's own pages (`loading`).
"""
