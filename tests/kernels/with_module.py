"""python -m tests.kernels.with_module MODULE.so PYTEST_ARGUMENT...: test another build."""

import importlib.util
import sys

import pytest

if __name__ == "__main__":
    spec = importlib.util.spec_from_file_location("moeray.kernels._native", sys.argv[1])
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    sys.exit(pytest.main(sys.argv[2:]))
