import random
import re
from xml.etree import ElementTree

import chains
import numpy as np
import pytest

import restride as rs
from tests.support.fusing import fuse_to_new


def lines_of(explanation):
    root = ElementTree.fromstring(explanation._repr_html_())
    assert {element.tag.rpartition("}")[2] for element in root.iter()} <= {"svg", "title", "text", "rect", "path"}
    return [element.text for element in root.iter("{http://www.w3.org/2000/svg}text")]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.pad(x, 3, "reflect"),
        lambda x: np.roll(x, (5, 9), (0, 1))[::2],
        lambda x: np.concatenate([x[::-1], x[2:9]])[:, 1::3],
        lambda x: np.pad(x, ((4, 4), (0, 0)), "wrap"),
    ],
)
@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray, np.flip])
def test_the_listed_assignments_rebuild_the_result(function, layout):
    x = layout(np.arange(600).reshape(20, 30))
    names = {"x": x, "out": np.full_like(function(x), -1)}
    for line in lines_of(function(rs.lazy(x)).explain()):
        if "\u2190" in line:
            exec(re.sub(r"\bin\b", "x", line.replace("out \u2190", "out[...] =").replace("\u2190", "=")), names)
    np.testing.assert_array_equal(names["out"], function(x))


def test_every_plan_gives_a_picture_of_bounded_size(scale):
    for seed in range(30 * scale):
        chain = chains.random_chain(random.Random(seed), largest=5000)
        explanation = rs.lazy(chain.apply(rs.lazy(chain.input))).explain()
        assert repr(explanation).startswith(lines_of(explanation)[0].rstrip("\u2026"))
        assert len(explanation._repr_html_()) < 200_000


def test_many_boxes_and_stages_are_summed_up():
    assert any(
        "more; the largest" in line
        for line in lines_of(rs.unfold(rs.lazy(np.ones((50, 60))), (7, 7), padding=3).explain())
    )
    assert "and 34 more stages" in lines_of(fuse_to_new(np.unstack).explain(np.ones((40, 2))))


def test_users_text_stays_text():
    x = np.zeros(4, [("<script>&", "i4")])
    assert any("<script>&" in line for line in lines_of(fuse_to_new(np.flip).explain(x)))
