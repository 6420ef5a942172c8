"""A pytest plug-in for `make test-python`: a test that imports torch, in any of its processes, is skipped."""

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except Exception as error:
        if "No module named 'torch'" in str(error):
            pytest.skip("needs torch")
        raise
