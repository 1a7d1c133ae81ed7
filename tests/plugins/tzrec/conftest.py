import pytest


@pytest.fixture
def case(shared, tmp_path):
    """Opens one of TorchEasyRec's reference cases by its name."""
    from tzrec_cases import Case

    return lambda name: Case(shared / "data/tzrec-models" / name, tmp_path / name)
