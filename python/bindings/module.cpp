#include "bindings.h"
#include "offload/offload.h"
#include "ordering.h"
#include "tensors/operands.h"

NB_MODULE(_native, module) {
  using namespace headrace::python;
  nb::set_leak_warnings(false);  // streams and devices are cached for the life of the process
  bind_errors(module);
  bind_runtime(module);
  bind_trace(module);
  bind_views(module);
  bind_dlpack(module);
  bind_torch_storage(module);
  bind_operands(module);
  bind_ordering(module);
  bind_transfer(module);
  bind_offload(module);
  bind_program(module);
  bind_group(module);
  bind_ranks(module);
  bind_reducer(module);
  bind_sharding(module);
  bind_sharded_copy(module);
  bind_checkpoint(module);
  bind_state(module);
  bind_checkpoint_source(module);
  bind_foreign(module);
  bind_object_client(module);
  bind_paths(module);
  bind_directory(module);
  bind_checkpointer(module);
  bind_signals(module);
  bind_audit_hook(module);
}
