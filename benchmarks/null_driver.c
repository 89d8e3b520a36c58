/* A CUDA driver that does nothing, so that the host's time for a call can be measured with no GPU.
 * It has one device, all host memory is pinned, and all work has ended as soon as it is queued. */
#include <stdint.h>
#include <string.h>

/* Each thread counts its calls that queue something on a stream, and all its others. */
static __thread uint64_t queued_calls;
static __thread uint64_t other_calls;

uint64_t null_driver_queued_calls(void) { return queued_calls; }
uint64_t null_driver_other_calls(void) { return other_calls; }

static char object;

static int succeed(void) { return ++other_calls, 0; }
static int queue(void) { return ++queued_calls, 0; }
static int give_one(int* out) { return *out = 1, succeed(); }
static int give_object(void** out) { return *out = &object, succeed(); }
static int is_capturing(void* stream, int* status) { return *status = 0, succeed(); }
static int refuse_memory(void) { return 2; }

static int exchange_capture_mode(int* mode) {
  static __thread int current;
  const int before = current;
  current = *mode;
  *mode = before;
  return succeed();
}

/* The back end asks for the type, the address on the device, and the allocation's start and size.
 */
static int pointer_attributes(unsigned count, int* names, void** values, uint64_t address) {
  *(unsigned*)values[0] = 1;
  *(uint64_t*)values[1] = address;
  *(uint64_t*)values[2] = 0;
  *(uint64_t*)values[3] = UINT64_MAX;
  return succeed();
}

static const struct {
  const char* name;
  void* function;
} functions[] = {
    {"cuDeviceGetCount", give_one},
    {"cuDeviceGetAttribute", give_one},
    {"cuDevicePrimaryCtxRetain", give_object},
    {"cuCtxGetCurrent", give_object},
    {"cuStreamCreateWithPriority", give_object},
    {"cuEventCreate", give_object},
    {"cuModuleLoadData", give_object},
    {"cuModuleGetFunction", give_object},
    {"cuMemAlloc", refuse_memory},
    {"cuMemHostAlloc", refuse_memory},
    {"cuStreamIsCapturing", is_capturing},
    {"cuThreadExchangeStreamCaptureMode", exchange_capture_mode},
    {"cuPointerGetAttributes", pointer_attributes},
    {"cuEventRecord", queue},
    {"cuStreamWaitEvent", queue},
    {"cuMemcpyAsync", queue},
    {"cuMemcpy2DAsync", queue},
    {"cuLaunchKernel", queue},
};

int cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t flags,
                        int* status) {
  *function = succeed;
  for (size_t i = 0; i < sizeof functions / sizeof *functions; ++i) {
    if (strcmp(name, functions[i].name) == 0) *function = functions[i].function;
  }
  return 0;
}
