"""A dataset's `state_dict` and `load_state_dict`."""

import json
from itertools import islice

import pytest
from torch.utils.data import DataLoader
from toy import rows

import rec
from rec.runtime.world import World


@pytest.fixture
def dataset(project):
    project.write("train", rows(640), row_group_size=50)
    source = project.job().data.train
    return lambda *world: rec.BaseDataset(
        source, rec.DataParser([]), batch_size=64, keep=["row"], world=World(*world)
    )


def numbers(batches):
    return [batch.kept_columns["row"].to_pylist() for batch in batches]


@pytest.mark.parametrize("taken", [0, 3, 10])
def test_a_pass_goes_on_exactly_and_the_next_is_whole(dataset, taken):
    first, second = dataset(), dataset()
    whole = numbers(first)
    before = numbers(islice(iter(first), taken))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert second.state_dict() == json.loads(json.dumps(first.state_dict()))
    assert before + numbers(second) == whole
    assert numbers(second) == whole


def test_a_loaded_state_lasts_until_a_batch_is_read(dataset):
    first, second, third = dataset(), dataset(), dataset()
    rest = numbers(first)[3:]
    numbers(islice(first, 3))
    second.load_state_dict(first.state_dict())
    iter(second)  # Some training loops ask for an iterator only to see whether there is one.
    third.reader.load_state_dict(first.reader.state_dict())
    assert numbers(second) == numbers(third) == rest


def test_the_states_of_all_ranks_resume_on_any_number(dataset):
    old, new = [dataset(rank, 2) for rank in range(2)], [dataset(rank, 3) for rank in range(3)]
    batches = [batch for each in old for batch in numbers(islice(each, 2))]
    states = [each.state_dict() for each in old]
    with pytest.raises(rec.RecError, match="that of reader 0 of 2, and this is reader 1 of 2"):
        old[1].load_state_dict(states[0])
    for each in new:
        each.load_state_dict(states)
        batches += numbers(each)
    assert sorted(row for batch in batches for row in batch) == list(range(640))


def test_a_changed_source_is_refused(dataset, project):
    next(iter(first := dataset()))
    project.write("train", rows(600))
    with pytest.raises(rec.RecError, match="has changed"):
        dataset().load_state_dict(first.state_dict())


def test_the_place_of_a_torch_loaders_workers_is_not_guessed(dataset):
    first = dataset()
    loader = DataLoader(first, batch_size=None, num_workers=1, collate_fn=lambda batch: batch.size)
    next(iter(loader))
    with pytest.raises(rec.RecError, match="workers know how far"):
        first.state_dict()
    next(iter(first))
    first.load_state_dict(first.state_dict())
    with pytest.raises((rec.RecError, RuntimeError), match="cannot take over"):
        next(iter(loader))
