"""Names all that the bytes of a cached page depend on, apart from the tokens."""

import hashlib
from pathlib import Path

import transformers

from runtime.operations import Operations
from runtime.options import ModelOptions

MODEL_SUFFIXES = (".safetensors", ".bin", ".json", ".py")


def fingerprint(options: ModelOptions, ops: Operations) -> bytes:
    """Reading the weights again would double a start, so a file stands for its size and times.
    No program can change a file without changing its ctime.
    """
    if options.gguf:
        files = [options.folder / name for name in options.gguf.files]
    else:
        files = sorted(f for f in options.folder.rglob("*") if f.suffix in MODEL_SUFFIXES)
    stats = {str(file.resolve()): file.stat() for file in files if file.exists()}
    facts = (
        [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()],
        (options.random_weights, options.remote_code, transformers.__version__),
        (ops.precision, ops.layout_name),
    )
    digest = hashlib.sha256(repr(facts).encode())
    # The runtime's source is the layout's version, so that no change can forget to raise one.
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.digest()
