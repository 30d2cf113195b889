import numpy as np
import pytest


@pytest.fixture(scope="session")
def listed():
    """A function that turns the arrays in nested dicts into lists, so that == compares them."""

    def convert(tree):
        if isinstance(tree, dict):
            return {name: convert(node) for name, node in tree.items()}
        return tree.tolist() if isinstance(tree, np.ndarray) else tree

    return convert
