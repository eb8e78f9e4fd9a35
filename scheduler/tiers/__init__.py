"""The tiers below the device's cache: host memory and disk.

Each holds entries under names that are digests of all that their bytes depend on (`names`). They
know nothing of the tree of pages. Pages are copied down as soon as they are computed (`saving`), so
an eviction or a restart finds them there already. They come back into a sequence's own pages
(`loading`).
"""
