PYTHON ?= python$(shell cat .python-version)
PEER_PYTHON ?= PYENV_VERSION=3.12 python3.12
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
DATA ?= ../shared/data
BIOID ?= $(DATA)/bioid
# Test processes. Many tests wait for a server, so there are more of these than cores.
JOBS ?= 3
# The tests start hundreds of processes, which share the cores and a bytecode cache.
TEST_ENV := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE=
RELEASE ?= d3b219f
LANDMARKER ?= ../shared/peer/face_landmarker.task

.PHONY: serve test lint openapi benchmark accuracy endurance install-all

serve: .venv/has-service
	$(BIN)/eyepoint serve

# SUITE=all adds the accuracy, training, paper, browser and deployment tests.
test: .venv/has-test .venv-generator/ready $(if $(filter all,$(SUITE)),.venv/has-train)
	$(TEST_ENV) $(BIN)/pytest --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder \
		$(if $(filter all,$(SUITE)),,-m "not slow")

lint: .venv/has-lint .venv/has-train
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

openapi: .venv/has-service
	$(BIN)/python -c "import json; from eyepoint.server.app import create_app; \
	print(json.dumps(create_app().openapi(), indent=2))" > openapi/openapi.json

benchmark: .venv/has-test .venv-peer/ready .venv-release/has-$(RELEASE)
	$(BIN)/python -m benchmarks.speed .venv-peer/bin/python .venv-release/bin/python \
		$(BIOID) $(LANDMARKER) $(DATA)/zju

accuracy: .venv/has-test .venv-peer/ready
	$(BIN)/python -m benchmarks.accuracy .venv-peer/bin/python $(LANDMARKER) \
		$(addprefix $(DATA)/,bioid muct masks sunglasses closed aflw scenes)
	$(BIN)/python -m benchmarks.video .venv-peer/bin/python $(LANDMARKER) $(DATA)/zju
	$(BIN)/python -m benchmarks.gaze $(DATA)/muct

endurance: .venv/has-test
	$(BIN)/python -m benchmarks.endurance

.venv/has-service: pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

# An extra of pyproject.toml: test, lint or train.
.venv/has-%: .venv/has-service
	$(INSTALL) --editable ".[$*]"
	touch $@

# Every extra, in one run of pip.
install-all:
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable ".[test,lint,train]"
	touch $(addprefix .venv/has-,service test lint train)

# A test's client generator would hold back our httpx and Typer, so it lives apart.
.venv-generator/ready:
	$(PYTHON) -m venv --clear .venv-generator
	.venv-generator/bin/pip install --quiet openapi-python-client==0.29.1
	touch $@

# The last MediaPipe with Face Mesh pins its own NumPy and OpenCV, and has no build past Python 3.12.
.venv-peer/ready: constraints.txt
	$(PEER_PYTHON) -m venv --clear .venv-peer
	.venv-peer/bin/pip install --quiet mediapipe==0.10.21 \
		$$(grep -E '^(fastapi|uvicorn|uvloop|httptools|websockets)==' constraints.txt)
	touch $@

# The last release, with the library versions that it pinned.
.venv-release/has-$(RELEASE):
	$(PYTHON) -m venv --clear .venv-release
	git archive --prefix=source/ $(RELEASE) | tar -x -C .venv-release
	cd .venv-release && bin/pip install --quiet --constraint source/constraints.txt ./source
	touch $@
