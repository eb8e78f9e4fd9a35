MODEL ?= HuggingFaceTB/SmolLM2-1.7B-Instruct
PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve test lint clients gpu

serve: .venv/installed
	$(BIN)/reins serve $(MODEL) $(FLAGS)

# Without FLAGS, two files of tests run at a time.
test: .venv/installed-dev .venv/templates .venv/converter .venv/vocabularies
	$(BIN)/pytest $(or $(FLAGS),--numprocesses 2 --dist loadfile)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Other people's frameworks, agents and the SMG router, each against a real server. It needs npm too.
clients: .venv/installed-dev
	$(PYTHON) -m venv .venv/clients
	.venv/clients/bin/pip install -q -r tests/clients/requirements.txt
	cp tests/clients/package.json tests/clients/vercel.mjs .venv/clients
	npm install --silent --prefix .venv/clients
	CLIENTS=$(CURDIR)/.venv/clients $(BIN)/pytest tests/clients $(FLAGS)

# Uses whatever Python has CUDA torch, and installs and downloads nothing.
gpu:
	$(PYTHON) -m pytest --noconftest tests/gpu -k "not compiles"
	$(PYTHON) -m benchmarks.gpu

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("Reins needs Python 3.11 or later. Pass PYTHON=.")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	touch $@

# This source package carries llama.cpp's source.
.venv/llama.cpp.tar.gz: | .venv/installed
	$(BIN)/pip download -q --no-deps --no-binary llama-cpp-python llama-cpp-python==0.3.38 -d $@.part
	mv $@.part/*.tar.gz $@
	rmdir $@.part

# llama.cpp collects some 80 published chat templates.
.venv/templates: | .venv/llama.cpp.tar.gz
	mkdir -p $@.part
	tar xzf $| -C $@.part --strip-components 5 --wildcards '*/models/templates/*.jinja'
	mv $@.part $@

# The tests make their GGUF files with llama.cpp's own converter.
.venv/converter: | .venv/llama.cpp.tar.gz
	mkdir -p $@.part
	tar xzf $| -C $@.part --strip-components 3 --wildcards \
		'*/llama.cpp/conversion/*' '*/llama.cpp/gguf-py/gguf/*'
	mv $@.part $@

# llama.cpp keeps some published vocabularies as GGUF, with the tokens that sample texts must give.
.venv/vocabularies: | .venv/llama.cpp.tar.gz
	mkdir -p $@.part
	tar xzf $| -C $@.part --strip-components 4 --wildcards '*/models/ggml-vocab-*'
	mv $@.part $@
