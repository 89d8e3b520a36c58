#include "sim/nccl/vendor.h"

#include "cuda/driver.h"

namespace headrace::test {
namespace {

bool has_no_context_or_mode() {
  cuda::Handle context = nullptr;
  int mode = 0;
  cuda::driver().CtxGetCurrent(&context);
  cuda::driver().ThreadExchangeStreamCaptureMode(&mode);
  return context == nullptr && mode == 0;
}

Vendor describe_cuda() {
  Vendor::Calls calls{"cuGetProcAddress"};
#define HEADRACE_NAME(name, ...) calls.emplace_back("cu" #name);
  HEADRACE_CUDA_CALLS(HEADRACE_NAME)
  HEADRACE_OPTIONAL_CUDA_CALLS(HEADRACE_NAME)
#undef HEADRACE_NAME
  return with_nccl_calls({
      .calls = calls,
      .waiting_calls = {"cuMemAlloc", "cuMemFree", "cuMemHostAlloc", "cuMemFreeHost",
                        "cuMemHostRegister", "cuMemHostUnregister"},
      .reported_calls = {"cuMemAlloc", "cuPointerGetAttributes", "cuEventRecord",
                         "cuEventSynchronize", "cuMemcpyAsync", "cuLaunchKernel",
                         "cuCtxPopCurrent"},
      .graph_calls = {"cuStreamBeginCapture", "cuGraphInstantiateWithFlags", "cuGraphLaunch",
                      "cuMemcpyAsync", "cuEventCreate", "cuStreamIsCapturing"},
      .failures_at_start = 25,
      .thread_is_untouched = has_no_context_or_mode,
      .passing_error = 999,  // CUDA_ERROR_UNKNOWN
      .out_of_memory = cuda::result::out_of_memory,
      .fault = "CUDA_ERROR_ILLEGAL_ADDRESS",
      .allocate = "cuMemAlloc",
      .deallocate = "cuMemFree",
      .create_pool = "cuMemPoolCreate",
      .allocate_on = "cuMemAllocFromPoolAsync",
      .pin = "cuMemHostRegister",
      .unpin = "cuMemHostUnregister",
      .copy = "cuMemcpyAsync",
      .launch = "cuLaunchKernel",
      .pci_address = "cuDeviceGetPCIBusId",
      .stream_synchronize = "cuStreamSynchronize",
      .stream_wait = "cuStreamWaitEvent",
      .event_record = "cuEventRecord",
      .event_synchronize = "cuEventSynchronize",
      .graph_launch = "cuGraphLaunch",
  });
}

const KnownVendor cuda_vendor("cuda", describe_cuda);

}  // namespace
}  // namespace headrace::test
