PYTHON ?= python3
BIN := .venv/bin
BROWSER_TESTS := tests/reporting/page/test_browser.py

.PHONY: demo test test-browsers test-lowest lint bench schemas reports docs

demo: .venv/.installed-demo
	$(BIN)/opbase run async_pipeline --out out/async_pipeline

test: .venv/.installed-test
	$(BIN)/pytest -q -n auto --ignore $(BROWSER_TESTS)

# In one process, since each would start its own Chromium and Firefox.
test-browsers: .venv/.installed-test
	$(BIN)/pytest -q $(BROWSER_TESTS)

# With each dependency at the lowest version that pyproject.toml allows. The node tests come
# with the onnx package, and old releases expect wrong results of Attention and QLinearMatMul.
test-lowest: .venv/lowest/.installed
	.venv/lowest/bin/pytest -q -n auto --ignore $(BROWSER_TESTS) \
		--ignore tests/frontends/onnx/test_onnx_nodes.py
	.venv/lowest/bin/pytest -q $(BROWSER_TESTS) -k chromium

lint: .venv/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.installed-test
	for script in benchmarks/bench_*.py; do $(BIN)/python $$script || exit; done

schemas: .venv/.installed-demo
	for kind in workload chip; do $(BIN)/opbase schema $$kind > schemas/$$kind.schema.json; done

docs: .venv/.installed-demo
	$(BIN)/opbase ops --markdown > docs/operators.md

reports: .venv/.installed-demo
	$(BIN)/python reports/pictures.py
	$(BIN)/python reports/claims.py

.venv/lowest/.installed: pyproject.toml .venv/.installed-test
	$(PYTHON) -m venv --clear $(@D)
	$(BIN)/python .ci/lowest.py > $(@D)/requirements.txt
	$(@D)/bin/pip install -q -r $(@D)/requirements.txt -e .
	touch $@

EXTRAS_test := [test]
EXTRAS_lint := [test,lint]

.venv/.installed-%: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e ".$(EXTRAS_$*)"
	$(BIN)/python -m compileall -q hwmodel opbase
	touch $@
