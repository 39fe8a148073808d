PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-slow lint docs dataset proto

demo: .venv/installed
	$(BIN)/lerobot-rl train

test: .venv/installed
	$(PYTEST) -m "not slow"

# Whole jobs in processes of their own.
test-slow: .venv/installed
	$(PYTEST) -m slow

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual and the reference, as a site in build/docs/html.
docs: .venv/installed
	$(BIN)/python docs/build.py

# Remakes the bundled demonstrations.
dataset: .venv/installed
	rm -rf build/demonstrations build/so101_lift.pkl
	$(BIN)/lerobot-rl record episodes=100 seed=1000 output_dir=build/demonstrations
	$(BIN)/lerobot-rl convert build/demonstrations build/so101_lift.pkl
	mv build/so101_lift.pkl datasets/so101_lift.pkl

# The generated code refuses a grpcio or protobuf older than its generator's, so this is the oldest that we allow.
proto:
	$(PYTHON) -m venv build/protoc
	build/protoc/bin/pip install --quiet grpcio-tools==1.73.1
	build/protoc/bin/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. --grpc_python_out=. lerobot_rl/collect/grpc/link.proto

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	# Their own requirements pin an old MuJoCo.
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps gym-xarm metaworld
	touch $@
