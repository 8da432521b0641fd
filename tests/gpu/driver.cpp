// The two answers that autograd wants from the driver before a backward pass. Built as libcuda.so.1.
extern "C" {
signed char fake_devices = 0;

int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) {
    *flags = 0;
    *active = 1;
    return 0;
}
}

namespace c10::cuda {
signed char device_count() noexcept { return fake_devices; }
}
