import functools
from typing import NamedTuple

import pytest

import interv as iv
from tests import zoo
from tests.hooks import reference as ref


class Case(NamedTuple):
    """A frozen model that tests share, a left-padded batch of three, and each row alone."""

    model: object
    batch: dict
    rows: list

    @property
    def lengths(self):
        return self.batch["attention_mask"].sum(dim=1).tolist()


@functools.cache
def _case(family):
    model, processor = zoo.build(family)
    model.requires_grad_(False)
    if family not in zoo.VISION:
        batch = ref.text(5, 9, 3)
        return Case(model, batch, ref.unpadded(batch))
    queries = [iv.Example("up " * index + "up", "red", scene.image) for index, scene in enumerate(zoo.task(family, 3))]
    batch, *rows = (iv.prepare(model, processor, part) for part in (queries, *([query] for query in queries)))
    return Case(model, batch, rows)


@pytest.fixture(params=zoo.FAMILIES)
def family(request):
    return _case(request.param)


@pytest.fixture(params=zoo.DECODERS)
def decoder(request):
    return _case(request.param)


@pytest.fixture(params=zoo.VISION)
def vlm(request):
    return _case(request.param)


@pytest.fixture
def llama():
    return _case("llama")
