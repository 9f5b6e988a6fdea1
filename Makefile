# Each target sets up what it needs in a virtual environment. PYTHON picks the interpreter.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH := torch==2.13.0
# The shipped cubins need this NVRTC, whichever CUDA release torch brings.
NVRTC := "cuda-bindings==12.9.*" "nvidia-cuda-nvrtc-cu12==12.9.*"

ENGINES ?= vllm sglang

.PHONY: demo test test-engines lint binaries clean

demo: $(VENV)/installed
	$(BIN)/itfs demo

# Many tests start a Python of their own, which PYTHONDONTWRITEBYTECODE would have compile the package anew.
test: $(VENV)/installed-dev
	$(BIN)/python -m compileall -q itfs
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(ARGS)

test-engines: $(ENGINES:%=$(VENV)/%/installed-engine)
	status=0; for engine in $(ENGINES); do \
	  env -u PYTHONDONTWRITEBYTECODE $(VENV)/$$engine/bin/python -m pytest --confcutdir tests/engines \
	    tests/engines/$$engine $(ARGS) || status=1; \
	done; exit $$status

lint: $(VENV)/installed-dev
	$(BIN)/python -m ruff check
	$(BIN)/python -m ruff format --check
	$(BIN)/python -m mypy

binaries: $(VENV)/nvrtc/installed
	$(VENV)/nvrtc/bin/python -m itfs.toolchain.binaries $(ARGS)

clean:
	rm -rf $(VENV) dist

# A torch that PYTHON already has is reused, since it was chosen for this machine's GPU.
$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	site=$$($(PYTHON) -c 'import importlib.metadata as m; print(m.distribution("torch").locate_file(""))' 2>/dev/null) \
	  && echo "$$site" > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/torch.pth" \
	  || $(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

$(VENV)/nvrtc/installed:
	$(PYTHON) -m venv $(VENV)/nvrtc
	$(VENV)/nvrtc/bin/pip install --quiet $(NVRTC)
	touch $@

# An engine's environment borrows torch and the test tools. The engine itself comes without its dependencies,
# which are a CUDA build of torch and several GB of GPU libraries.
$(VENV)/%/installed-engine: $(VENV)/installed-dev tests/engines/%/requirements.txt tests/engines/%/no-deps.txt
	$(BIN)/python -m venv --without-pip $(@D)
	$(BIN)/python -c 'import sys; print(*(p for p in sys.path if p.endswith("-packages")), sep="\n")' \
	  > "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"
	$(@D)/bin/python -m pip install --quiet --no-compile -r tests/engines/$*/requirements.txt
	$(@D)/bin/python -m pip install --quiet --no-compile --no-deps -r tests/engines/$*/no-deps.txt --editable .
	touch $@
