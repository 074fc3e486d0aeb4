import logging
import threading
from collections import Counter, OrderedDict, defaultdict, deque

import torch
from hypothesis import given
from hypothesis import strategies as st

from hyperloss._engine.structure import flatten, unflatten
from tests.engine.test_target import Pair, Record


def containers(inner):
    lists, dicts = (
        st.lists(inner, max_size=3),
        st.dictionaries(st.text(max_size=2), inner, max_size=3),
    )
    return st.one_of(
        lists,
        lists.map(tuple),
        lists.map(lambda items: deque(items, maxlen=5)),
        dicts,
        dicts.map(OrderedDict),
        dicts.map(lambda items: defaultdict(list, items)),
        st.builds(Pair, inner, inner),
        st.builds(Record, inner, st.text(max_size=2)),
        st.sets(st.integers(0, 5)).map(Counter),
    )


@given(st.recursive(st.none() | st.integers() | st.text(max_size=2), containers, max_leaves=12))
def test_round_trip(value):
    leaves, node = flatten(value)
    assert repr(unflatten(node, leaves)) == repr(value)
    assert hash(node) == hash(flatten(value)[1])


class Vertex:
    def __init__(self):
        self.neighbours, self.weight = [], torch.ones(1)


def test_a_dense_graph_is_copied_once_with_its_cycles():
    graph = [Vertex() for _ in range(15)]
    for vertex in graph:
        vertex.neighbours += graph
    leaves, node = flatten(graph)
    twin = unflatten(node, leaves)
    assert len(leaves) == 15
    assert twin[0] is not graph[0]
    assert all(vertex.neighbours == twin for vertex in twin)


def test_what_is_more_than_its_attributes_is_a_leaf():
    class Sentinel:
        pass

    values = [
        logging.getLogger("a"),
        threading.Event(),
        Sentinel(),
        torch.Size([1]),
        torch.nn.ReLU(),
    ]
    assert all(a is b for a, b in zip(flatten(values)[0], values, strict=True))
