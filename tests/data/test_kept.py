import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rademacher_torch.data.batches import join, size_in_bytes
from rademacher_torch.data.fingerprints import fingerprints
from rademacher_torch.data.intake import Intake, RowKeys
from rademacher_torch.data.kept import KeptExamples
from rademacher_torch.data.layout import BatchLayout
from rademacher_torch.data.record import RowRecord
from rademacher_torch.runtime.distributed import SINGLE_PROCESS

LAYOUT = BatchLayout(is_mixable=True, inputs=("batch[0]",))
ROWS, WIDTH = 400, 1024
X = torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(0))


def keep(passes, memory):
    """Each batch holds the rows, their numbers, and the number of the pass."""
    intake, kept = Intake(RowKeys(0, False), SINGLE_PROCESS, memory), KeptExamples(memory, keeps_repeats=False)
    for number, batches in enumerate(passes):
        for rows in batches:
            intake.add((X[rows], rows, torch.full_like(rows, number)))
            for block in intake.blocks(LAYOUT):
                kept.add(block)
            assert sum(size_in_bytes(block.batch) for block in kept.blocks) <= memory
        kept.make_room()
    return join(list(kept.sample(ROWS, 32, SINGLE_PROCESS).examples.batches()))


@given(st.integers(0, 99), st.integers(1, 64), st.integers(1, 3), st.sampled_from([2**19, 2**20, 2**23]))
def test_the_sample_is_the_same_in_any_order_and_holds_the_latest_copies(seed, batch_size, passes, memory):
    generator = torch.Generator().manual_seed(seed)
    x, rows, ages = keep([torch.randperm(ROWS, generator=generator).split(batch_size) for _ in range(passes)], memory)
    assert torch.equal(x, X[rows])
    assert torch.equal(rows, keep([torch.arange(ROWS).split(16)], memory)[1])
    assert (ages == passes - 1).all()
    assert len(rows.unique()) == len(rows) >= min(ROWS, 0.6 * memory / (4 * WIDTH))


def test_the_sample_of_sorted_data_is_spread_evenly():
    rows = keep([torch.arange(ROWS).split(16)], 2**20)[1]
    assert float(rows[:100].float().mean()) == pytest.approx(ROWS / 2, abs=3 * ROWS / 12**0.5 / 10)


def test_fingerprints_are_part_of_the_stored_format():
    batch = (torch.tensor([[1.0, 2.0], [0.5, 0.0]]), torch.tensor([[3, 4], [5, 6]]), ["a", "b"])
    found = fingerprints(batch, 2, ["batch[0]", "batch[1]", "batch[2]"])
    assert found.tolist() == [3240262041644167458, 853512209159237164]


@given(st.integers(0, 99), st.integers(0, 5), st.integers(0, 5))
def test_padding_with_zeros_and_the_floating_type_change_no_fingerprint(seed, height, width):
    images = torch.randn(6, 2, 3, 4, generator=torch.Generator().manual_seed(seed))
    padded = torch.nn.functional.pad(images, (0, width, 0, height)).double()
    assert fingerprints(images, 6, ["batch"]).tolist() == fingerprints(padded, 6, ["batch"]).tolist()


@pytest.mark.parametrize("values", [(0, 1), (-1.0, 1.0), (0.0, 1.0)])
def test_all_rows_of_twelve_bits_differ(values):
    rows = torch.cartesian_prod(*[torch.tensor(values)] * 12)
    assert len(np.unique(fingerprints(rows, len(rows), ["batch"]))) == 2**12


@given(st.lists(st.lists(st.integers(0, 2**64 - 1), max_size=20), max_size=5), st.lists(st.integers(0, 2**64 - 1)))
def test_the_record_is_a_set_that_survives_saving(parts, others):
    record, loaded = RowRecord(), RowRecord()
    for part in parts:
        record.add(np.array(part, np.uint64))
        record.synchronize(SINGLE_PROCESS)
    loaded.load_state_dict(record.state_dict())
    members = {number for part in parts for number in part}
    asked = [*members, *others]
    assert len(loaded) == len(members)
    assert loaded.holds(np.array(asked, np.uint64)).tolist() == [number in members for number in asked]


def test_a_full_record_says_so():
    record = RowRecord()
    record.add(np.arange(2**23 + 1, dtype=np.uint64))
    record.synchronize(SINGLE_PROCESS)
    assert len(record) == 2**23
    assert "full" in record.blind_spots[0]
