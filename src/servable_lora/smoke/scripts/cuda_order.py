"""Print the UUID of each GPU in the order in which CUDA numbers them. It makes no context, and so takes no memory."""

import ctypes
import uuid

if __name__ == "__main__":
    driver = ctypes.CDLL("libcuda.so.1")
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        raise SystemExit(1)

    for number in range(count.value):
        device = ctypes.c_int()
        identity = ctypes.create_string_buffer(16)
        if driver.cuDeviceGet(ctypes.byref(device), number) or driver.cuDeviceGetUuid(identity, device):
            raise SystemExit(1)
        print(f"GPU-{uuid.UUID(bytes=identity.raw)}")
