#include "sim/nccl/vendor.h"

#include "hip/runtime.h"

namespace headrace::test {
namespace {

bool has_no_device_mode_or_error() {
  const hip::Runtime& hip = hip::runtime();
  int device = 0;
  int mode = 0;
  hip.GetDevice(&device);
  hip.ThreadExchangeStreamCaptureMode(&mode);
  return device == 0 && mode == 0 && hip.GetLastError.unchecked() == hip::result::success;
}

Vendor describe_hip() {
  Vendor::Calls calls;
#define HEADRACE_NAME(name, ...) calls.emplace_back("hip" #name);
  HEADRACE_HIP_CALLS(HEADRACE_NAME)
#undef HEADRACE_NAME
  return with_nccl_calls({
      .calls = calls,
      .waiting_calls = {"hipMalloc", "hipFree", "hipHostMalloc", "hipHostFree", "hipHostRegister",
                        "hipHostUnregister"},
      .reported_calls = {"hipMalloc", "hipPointerGetAttribute", "hipEventRecord",
                         "hipStreamWriteValue32", "hipMemcpyAsync", "hipModuleLaunchKernel",
                         "hipHostGetDevicePointer", "hipGetDevice"},
      .graph_calls = {"hipStreamBeginCapture", "hipGraphInstantiateWithFlags", "hipGraphUpload",
                      "hipGraphLaunch", "hipMemcpyAsync", "hipEventCreateWithFlags",
                      "hipStreamIsCapturing"},
      .failures_at_start = 17,
      .thread_is_untouched = has_no_device_mode_or_error,
      .passing_error = 999,  // hipErrorUnknown
      .out_of_memory = hip::result::out_of_memory,
      .fault = "hipErrorIllegalAddress",
      .allocate = "hipMalloc",
      .deallocate = "hipFree",
      .create_pool = "hipMemPoolCreate",
      .allocate_on = "hipMallocFromPoolAsync",
      .pin = "hipHostRegister",
      .unpin = "hipHostUnregister",
      .copy = "hipMemcpyAsync",
      .launch = "hipModuleLaunchKernel",
      .pci_address = "hipDeviceGetPCIBusId",
      .stream_synchronize = "hipStreamSynchronize",
      .stream_wait = "hipStreamWaitEvent",
      .event_record = "hipEventRecord",
      .event_synchronize = "hipStreamWriteValue32",  // by which the host hears of an event
      .graph_launch = "hipGraphLaunch",
  });
}

const KnownVendor hip_vendor("hip", describe_hip);

}  // namespace
}  // namespace headrace::test
