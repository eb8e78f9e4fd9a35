"""Runs llama.cpp's converter on checkpoints that have no tokenizer.

It needs a newer `gguf` package than ours, which it brings along, so it has a process of its own.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

CONVERTER = Path(__file__).parents[1] / ".venv/converter"
FILE = "model.gguf"


def convert(options_by_folder):
    """Writes FILE in each folder. Options are the converter's, and `ftype` is given by name."""
    jobs = json.dumps({str(folder): options for folder, options in options_by_folder.items()})
    paths = os.pathsep.join(map(str, [CONVERTER, CONVERTER / "gguf-py"]))
    # With -P, no module in this folder hides one of the converter's.
    command = [sys.executable, "-P", __file__, jobs]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]


def _convert(folder, ftype="ALL_F32", **options):
    import conversion
    import gguf
    from conversion.base import ModelBase, TextModel

    TextModel.prepare_metadata = ModelBase.prepare_metadata  # This leaves out the vocabulary.
    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    kind = conversion.get_model_class(architecture)
    kind.no_mtp = True  # transformers builds no draft heads.
    kind(folder, gguf.LlamaFileType[ftype], folder / FILE, eager=True, **options).write()


if __name__ == "__main__":
    for folder, options in json.loads(sys.argv[1]).items():
        print("Converting", folder, file=sys.stderr)
        _convert(Path(folder), **options)
