"""A plan that breaks one of its stated rules is not run."""

import numpy as np
import pytest
from graphs import explain, reduced

from restride.plan.model import Step
from restride.plan.verify import verify


def with_box(stage, **changes):
    return stage._replace(boxes=(stage.boxes[0]._replace(**changes),))


FAULTS = {
    "no starting value": lambda fill, add, cast: (add, cast),
    "read before it is written": lambda fill, add, cast: (cast, fill, add),
    "do not fill the result": lambda fill, add, cast: (fill, add, with_box(cast, extents=(4,))),
    "writes to a source": lambda fill, add, cast: (fill._replace(buffer=0), add, cast),
    "does not fill its accumulators": lambda fill, add, cast: (fill, add._replace(accumulators=(64,)), cast),
    "not there yet": lambda fill, add, cast: (
        fill,
        add,
        with_box(cast, expression=(Step("cast", np.dtype("f4"), (0,)),)),
    ),
    "leaves its buffer": lambda fill, add, cast: (
        fill,
        with_box(add, reads=(add.boxes[0].reads[0]._replace(gathered=(0, 4)),)),
        cast,
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_each_rule_is_checked(message):
    plan = explain(reduced(np.ones((5, 60), np.float32), 1))._plan
    verify(plan)
    with pytest.raises(AssertionError, match=message):
        verify(plan._replace(stages=FAULTS[message](*plan.stages)))
