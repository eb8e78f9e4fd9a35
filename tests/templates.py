"""Every chat template that the tests have, and what Reins makes of each."""

import re
from functools import cache
from pathlib import Path

import pytest

from parsers.derivation.recognition import recognise
from parsers.derivation.specimens import TAG
from server.prompt.probes import Probes
from server.prompt.renderer import Renderer
from server.prompt.template import Template
from tests.checkpoints import END, byte_tokenizer, marker_tokens
from tests.shared import SHARED

LLAMA_CPP = Path(__file__).parents[1] / ".venv/templates"
FOLDERS = Path(__file__).parent / "data/templates", SHARED / "formats/templates", SHARED / "faults"
# These take speech or fields of their own, and no chat.
NOT_FOR_CHAT = re.compile("-tts|-ASR|translategemma")

FILES = {file.name: file for folder in FOLDERS for file in sorted(folder.glob("*.jinja"))}
FILES |= {
    f"llama.cpp/{file.name}": file
    for file in sorted(LLAMA_CPP.glob("*.jinja"))
    if not NOT_FOR_CHAT.search(file.name)
}
needs_llama_cpp = pytest.mark.skipif(not LLAMA_CPP.is_dir(), reason="run `make .venv/templates`")


def source(name):
    file = FILES.get(name) or FILES.get(f"llama.cpp/{name}")
    if not file:
        pytest.skip(f"{name} is in neither ../shared nor .venv/templates")
    return file.read_text()


class Loaded:
    def __init__(self, text):
        self.template = Template(text, {"bos_token": "<s>", "eos_token": END})
        self.probes = Probes(self.template)
        self.specimens = self.probes.specimens
        self.format, self.doubt = recognise(self.specimens, text, ())
        self.renderer = Renderer(
            byte_tokenizer(marker_tokens(self.format)), self.format, self.probes
        )

    def text(self, conversation, **variables):
        return self.renderer.tokenizer.mend(self.renderer.text(conversation, variables))


@cache
def loaded(name):
    return Loaded(source(name))


def last_marker_onwards(text):
    starts = [found.start() for found in re.finditer(TAG, text)]
    return text[starts[-1] :] if starts else text
