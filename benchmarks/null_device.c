/* A device and a collective library that do no work, so that a call's time is all the host's.
 * Like CUDA's back end, it takes a batch of copies in one call. */
#include <headrace/collectives.h>

#define headrace_backend example_backend
#include "../examples/plugin/toy.c"
#undef headrace_backend

static hr_status skip_copies(int32_t device, hr_stream stream, hr_direction direction,
                             const hr_box* boxes, size_t count) {
  return HR_OK;
}

const hr_backend* headrace_backend(void) {
  static hr_backend table;
  table = *example_backend();
  table.name = "null";
  table.copy_boxes = skip_copies;
  table.event_query = nothing_to_wait_for;
  return &table;
}

static hr_status open_communicator(int32_t device, const void* ticket, int32_t rank, int32_t ranks,
                                   hr_communicator* opened) {
  return allocate(device, 1, opened);
}

static hr_status skip_messages(int32_t device, hr_communicator communicator, hr_stream stream,
                               const hr_message* messages, size_t count) {
  return HR_OK;
}

static int32_t reduces(hr_element element, hr_operator op) { return 1; }

static hr_status skip_all_reduce(int32_t device, hr_communicator communicator, hr_stream stream,
                                 const hr_reduction* reduction) {
  return HR_OK;
}

static hr_status skip_reduce(int32_t device, hr_communicator communicator, hr_stream stream,
                             const hr_reduction* reduction, int32_t root) {
  return HR_OK;
}

const hr_collectives* headrace_collectives(void) {
  static const hr_collectives table = {
      .size = sizeof(hr_collectives),
      .abi = HR_COLLECTIVES_ABI,
      .name = "null collectives",
      .backend = "null",
      .last_error = last_error,
      .ticket = nothing_to_wait_for,
      .open = open_communicator,
      .close = deallocate,
      .abort = deallocate,
      .exchange = skip_messages,
      .reduces = reduces,
      .all_reduce = skip_all_reduce,
      .reduce = skip_reduce,
  };
  return &table;
}
