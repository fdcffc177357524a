PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PARALLEL := --numprocesses 2 --dist loadfile

.PHONY: install demo test gpu lint floors kills docs ray transformers

install: $(INSTALLED)

$(INSTALLED): pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/python tools/train.py configs/dakb_demo.py
	$(BIN)/dakb report work_dirs/dakb_demo --out work_dirs/dakb_demo/report.html

test: $(INSTALLED)
	$(BIN)/python -m pytest $(PARALLEL)

# This target uses .venv if it exists, and otherwise the packages that $(PYTHON) finds.
DEVICE ?= cuda
CUB ?= data/CUB_200_2011
PHOTOS ?= data/cub20
gpu:
	PATH="$(CURDIR)/$(BIN):$$PATH" PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(PYTHON) tools/check_gpu.py --device "$(DEVICE)" --cub "$(CUB)" --photos "$(PHOTOS)"

# The lowest version of each requirement, on the oldest Python. Export needs a newer torch.
FLOORS := .venv-floors
floors:
	python3.10 -m venv --clear $(FLOORS)
	sed -n 's/^    "\([a-z_-]*\)>=\([0-9.]*\).*/\1==\2/p' pyproject.toml > $(FLOORS)/floors.txt
	$(FLOORS)/bin/python -m pip install --constraint $(FLOORS)/floors.txt '.[mmcv,test]'
	$(FLOORS)/bin/python -m pytest $(PARALLEL) -k 'not export and not onnx'
	$(FLOORS)/bin/python -m pip install '.[export]' torch==2.9.0 torchvision==0.24.0
	$(FLOORS)/bin/python -m pytest $(PARALLEL) -k 'export or onnx'

# MMPretrain cannot import its own models beside these two packages, which stay out of .venv's path.
TRANSFORMERS := $(CURDIR)/.venv/transformers5
transformers: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --upgrade --target "$(TRANSFORMERS)" 'transformers>=5' pycocotools
	PYTHONPATH="$(TRANSFORMERS)" $(BIN)/python -m pytest tests/apis/test_ecosystem.py \
		-k test_upstream_runner_trains_our_neck_and_head

kills: $(INSTALLED)
	$(BIN)/python tools/kill_training.py

# Ray is not a dependency, so only this target installs it.
ray: $(INSTALLED)
	$(BIN)/python -m pip install 'ray[data]'
	$(BIN)/python tools/check_ray.py

docs: $(INSTALLED)
	$(BIN)/python tools/generate_docs.py

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
