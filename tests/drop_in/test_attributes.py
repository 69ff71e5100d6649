"""A tensor's attributes travel if they can, and never keep the tensor from travelling."""

import functools
import threading
import weakref

import numpy as np
import pytest
import tensorhop
import tensorhop.multiprocessing as mp
import torch
from support.routes import ROUTES, by_arguments, by_pipe, by_queue
from torch import nn


def look(tensors):
    return [(type(tensor), tensor.tolist(), sorted(vars(tensor))) for tensor in tensors]


@pytest.mark.parametrize("route", [*ROUTES, by_arguments])
def test_attributes_that_do_not_pickle_stay_behind(route):
    tensors, leaf = [torch.ones(1), nn.Parameter(torch.ones(1))], torch.ones(1, requires_grad=True)
    shared_list = [1, threading.Lock()]
    for tensor in tensors:
        tensor.source, tensor.load, tensor.graph = weakref.ref(leaf), lambda: None, leaf * 2
        tensor.first, tensor.second = shared_list, shared_list
        tensor.objects = np.array([threading.Lock()])
        tensor.unit, tensor.mask = "m", torch.zeros(1)
    assert route(look, tensors) == [(type(tensor), [1], ["mask", "unit"]) for tensor in tensors]
    assert len(vars(tensors[0])) == 8


class Layer:
    def __init__(self):
        self.lock = threading.Lock()

    def load(self):
        pass


@pytest.mark.parametrize("route", [by_queue, by_pipe])
def test_an_attribute_is_judged_by_all_that_it_reaches(route):
    parameter, (closed, _other) = nn.Parameter(torch.ones(1)), mp.Pipe()
    closed.close()
    parameter.method, parameter.end = Layer().load, closed
    parameter.local = functools.partial(lambda x: x, 1)
    parameter.graph = functools.partial(torch.add, parameter * 2)
    parameter.fine = functools.partial(max, 1)
    assert route(look, [parameter]) == [(nn.Parameter, [1], ["fine"])]


def test_a_long_chain_of_tensors_does_not_overflow_the_stack():
    last, queue = None, mp.Queue()
    for number in range(2000):
        tensor = torch.tensor([number])
        tensor.previous, last = last, tensor
    queue.put(last)
    assert queue.get().tolist() == [1999]


class Counted:
    times_pickled = 0

    def __getstate__(self):
        Counted.times_pickled += 1
        return vars(self)


def test_an_owner_that_every_parameter_names_is_tried_once_and_arrives_as_one():
    owner, queue = Counted(), mp.Queue()
    owner.parameters = [nn.Parameter(torch.ones(1)) for _ in range(50)]
    for parameter in owner.parameters:
        parameter.owner = owner
    queue.put(owner)
    arrived = queue.get()
    assert all(parameter.owner is arrived for parameter in arrived.parameters)
    assert Counted.times_pickled == 2


@pytest.mark.parametrize("route", [by_queue, by_pipe])
def test_a_class_of_parameter_that_has_no_name_arrives_as_a_parameter(route):
    class Local(nn.Parameter):
        pass

    assert route(look, [Local(torch.ones(1))]) == [(nn.Parameter, [1], [])]


def test_the_core_queue_refuses_them_as_pickle_does():
    tensor = torch.ones(1)
    tensor.lock = threading.Lock()
    with pytest.raises(TypeError, match="pickle"):
        tensorhop.Queue().put(tensor)


class Unloadable:
    def __init__(self, *parts):
        self.parts = parts

    def __reduce__(self):
        return int, (self.parts,)


@pytest.mark.parametrize("route", [by_queue, by_pipe])
def test_an_attribute_that_does_not_load_is_dropped_whatever_it_leads_to(route):
    first, second, third = tensors = [torch.ones(1) for _ in range(3)]
    first.fine = functools.partial(torch.add, second)
    first.owner = second.owner = Unloadable(first, second, torch.zeros(1))
    third.alone = Unloadable()
    third.again, third.masks = [third.alone], [torch.zeros(1)]
    kept = [["fine"], [], ["masks"]]
    assert route(look, tensors) == [(torch.Tensor, [1], names) for names in kept]


def test_an_owner_that_only_attributes_name_arrives_as_one():
    owner, queue = Counted(), mp.Queue()
    owner.parameters = [nn.Parameter(torch.ones(1)) for _ in range(1500)]
    for parameter in owner.parameters:
        parameter.load = functools.partial(print, owner)
    queue.put(owner.parameters[:2])
    first, second = queue.get()
    (arrived,) = first.load.args
    assert arrived.parameters[0] is first and arrived.parameters[1] is second
    assert all(parameter.load.args[0] is arrived for parameter in arrived.parameters)
