"""Tensors that claim to be on another maker's device. Their bytes are in host memory."""

import multiprocessing
import os
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import tensorhop
import torch
from support import finish
from support.heap_probes import raises
from tensorhop._torch import forking


class LeftToPyTorchError(Exception):
    pass


def claiming(device, values):
    storage = torch._C._construct_storage_from_data_pointer(
        values.data_ptr(), torch.device(device), values.nbytes
    )
    place = {"size": values.shape, "stride": values.stride(), "storage_offset": 0}
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(
        {**place, "dtype": values.dtype}, storage
    )


def send(device):
    torch.version.hip = "6.4" if device == "cuda:0" else None
    context, values = tensorhop.get_context("fork"), torch.arange(3.0)
    tensor = claiming(device, values)
    refuse = mock.Mock(side_effect=LeftToPyTorchError)
    with mock.patch.multiple(torch.UntypedStorage, _share_cuda_=refuse, _share_fd_cpu_=refuse):
        for put in (context.Queue().put, context.Pipe()[0].send, ForkingPickler.dumps):
            with raises(LeftToPyTorchError):
                put([torch.ones(2), tensor])
    assert tensorhop.share(tensor) is tensor and not tensorhop.is_shared(tensor)
    assert tensor.data_ptr() == values.data_ptr()

    queue = tensorhop.Queue()
    # No kernel could run on such a tensor, so these stand in for the two copies.
    with mock.patch.multiple(
        torch.Tensor, cpu=lambda _: values.clone(), to=lambda self, device: (self.tolist(), device)
    ):
        queue.put(tensor)
        assert queue.get() == ([0, 1, 2], torch.device(device))
    if torch.version.hip:
        for wanted in ("cuda", "cuda:0"):
            with raises(ValueError, "AMD GPU"):
                tensorhop.empty(1, torch.float32, wanted)


IMPORTED_BY = os.getpid()


def _tell_importer(queue):
    queue.put(IMPORTED_BY)


def auto(module, how):
    def is_forked():
        queue = tensorhop.Queue()
        child = tensorhop.get_context("auto").Process(target=_tell_importer, args=(queue,))
        child.start()
        finish(child)
        return queue.get() == multiprocessing.current_process().pid

    build = {"cuda": "hip", "xpu": "xpu"}[module]
    setattr(torch.version, build, "1")
    forking._DEVICE_FILES[build] = os.path.realpath(__file__)
    assert is_forked()
    if how == "initialised":
        getattr(torch, module)._initialized = True
    else:
        os.open(__file__, os.O_RDONLY)
    assert not is_forked()
