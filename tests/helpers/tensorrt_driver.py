"""A stand-in for NVIDIA's driver, on the host's memory. scripts/check_gpu.py uses the real one."""

import ctypes

OUT_OF_MEMORY, INVALID_CONTEXT = 2, 201
ERROR_NAMES = {OUT_OF_MEMORY: b"CUDA_ERROR_OUT_OF_MEMORY"}
PRIMARY = 100  # plus the device's number


def store(reference, value):
    reference._obj.value = value
    return 0


class Driver:
    def __init__(self):
        self.held, self.owners = {}, {}  # by address: the memory, and its context
        self.allocations = self.copy_status = 0
        self.room = 1 << 30
        self.contexts, self.retained = [], []  # this thread's stack, and the primary ones in use
        self.device = self.own_context = None  # what the program has chosen or made, if anything

    def _current(self):
        return self.contexts[-1] if self.contexts else self.own_context

    def cuInit(self, flags):
        return 0

    def cuGetErrorName(self, status, name):
        return store(name, ERROR_NAMES.get(status))

    def cuDeviceGet(self, device, number):
        return store(device, number)

    def cuCtxGetDevice(self, device):
        return INVALID_CONTEXT if self.device is None else store(device, self.device)

    def cuCtxGetCurrent(self, context):
        return store(context, self._current())

    def cuCtxSynchronize(self):
        return 0 if self._current() else INVALID_CONTEXT

    def cuDevicePrimaryCtxRetain(self, context, device):
        self.retained.append(device.value)
        return store(context, PRIMARY + device.value)

    def cuDevicePrimaryCtxRelease_v2(self, device):
        self.retained.remove(device.value)
        return 0

    def cuCtxPushCurrent_v2(self, context):
        self.contexts.append(context.value)
        return 0

    def cuCtxPopCurrent_v2(self, context):
        return store(context, self.contexts.pop())

    def cuMemAlloc_v2(self, address, size):
        if size.value > self.room:
            return OUT_OF_MEMORY
        block = ctypes.create_string_buffer(size.value)
        self.held[ctypes.addressof(block)] = block
        self.owners[ctypes.addressof(block)] = self._current()
        self.allocations += 1
        return store(address, ctypes.addressof(block))

    def cuMemcpyHtoD_v2(self, address, source, size):
        if self._current() != self.owners[address.value]:
            return INVALID_CONTEXT
        self.held[address.value][:] = ctypes.string_at(source, size.value)
        return self.copy_status

    def cuMemFree_v2(self, address):
        if self._current() != self.owners[address.value]:
            return INVALID_CONTEXT
        del self.held[address.value]
        return 0


def installed(monkeypatch):
    """The body of a fixture. Afterwards, everything must have been given back."""
    driver = Driver()
    monkeypatch.setattr("calibprep.tensorrt.network_inputs._driver", lambda: driver)
    yield driver
    assert not driver.held and not driver.retained and not driver.contexts
