// This plug-in exposes BKCL, Kunlunxin's collective library, as the C table of collectives.h.
#include <bkcl.h>
#include <xpu/runtime.h>

#include <cstdio>
#include <cstring>
#include <optional>
#include <span>

#include "headrace/collectives.h"

namespace {

static_assert(sizeof(BKCLUniqueId) <= HR_TICKET_BYTES);

thread_local char last_failure[96];

// Records the first failure in a sequence of calls, so that a failed clean-up does not hide the
// cause.
class Calls {
 public:
  bool succeeds(const char* name, int code, int success) {
    if (code != success && status_ == HR_OK) {
      std::snprintf(last_failure, sizeof last_failure, "%s gave error %d", name, code);
      status_ = HR_FAILED;
    }
    return code == success;
  }
  [[nodiscard]] hr_status status() const { return status_; }

 private:
  hr_status status_ = HR_OK;
};

#define HEADRACE_XPU(call, ...) calls.succeeds(#call, call(__VA_ARGS__), 0)
#define HEADRACE_BKCL(call, ...) \
  calls.succeeds(#call, static_cast<int>(call(__VA_ARGS__)), static_cast<int>(BKCL_SUCCESS))

// Runs `work` with `device` current. BKCL uses the thread's current device to choose the hardware
// and to interpret the null stream.
template <typename Work>
hr_status on_device(int32_t device, const Work& work) {
  Calls calls;
  int before = 0;
  if (HEADRACE_XPU(xpu_current_device, &before) && HEADRACE_XPU(xpu_set_device, device)) {
    work(calls);
    HEADRACE_XPU(xpu_set_device, before);
  }
  return calls.status();
}

BKCLContext_t context(hr_communicator communicator) {
  return static_cast<BKCLContext_t>(communicator);
}

std::optional<BKCLDataType> type_of(hr_element element) {
  switch (element) {
    case HR_U8:
      return BKCL_UINT8;
    case HR_I32:
      return BKCL_INT32;
    case HR_I64:
      return BKCL_INT64;
    case HR_F16:
      return BKCL_FLOAT16;
    case HR_BF16:
      return BKCL_BFLOAT16;
    case HR_F32:
      return BKCL_FLOAT;
    case HR_F64:
      return BKCL_FLOAT64;
    default:
      return std::nullopt;
  }
}

BKCLOp operator_of(hr_operator op) {
  if (op == HR_SUM) return BKCL_ADD;
  if (op == HR_PRODUCT) return BKCL_PRODUCT;
  return op == HR_MIN ? BKCL_MIN : BKCL_MAX;
}

int32_t reduces(hr_element element, hr_operator op) {
  // Minima and maxima of floats are not offered, because the vendor does not specify how they treat
  // NaN.
  const bool compares_floats = (op == HR_MIN || op == HR_MAX) && element >= HR_F16;
  return type_of(element) && op != HR_AVERAGE && !compares_floats;
}

hr_status issue_ticket(int32_t device, void* ticket) {
  return on_device(device, [&](Calls& calls) {
    BKCLUniqueId id{};
    if (HEADRACE_BKCL(bkcl_get_unique_id, &id)) std::memcpy(ticket, &id, sizeof id);
  });
}

hr_status open_context(int32_t device, const void* ticket, int32_t rank, int32_t ranks,
                       hr_communicator* opened) {
  return on_device(device, [&](Calls& calls) {
    BKCLUniqueId id{};
    std::memcpy(&id, ticket, sizeof id);
    BKCLContext_t made = nullptr;
    if (HEADRACE_BKCL(bkcl_init_rank, &made, rank, ranks, &id)) *opened = made;
  });
}

hr_status close_context(int32_t device, hr_communicator on) {
  bool is_closed = false;
  const hr_status status = on_device(
      device, [&](Calls& calls) { is_closed = HEADRACE_BKCL(bkcl_destroy_context, context(on)); });
  // A destroyed context counts as closed, or the caller would go on to abort it.
  return is_closed ? HR_OK : status;
}

hr_status abort_context(int32_t device, hr_communicator on) {
  return on_device(device, [&](Calls& calls) { HEADRACE_BKCL(bkcl_comm_abort, context(on)); });
}

hr_status exchange(int32_t device, hr_communicator on, hr_stream stream, const hr_message* messages,
                   size_t count) {
  return on_device(device, [&](Calls& calls) {
    if (!HEADRACE_BKCL(bkcl_group_start, )) return;
    for (const auto& [data, bytes, peer, sends] : std::span(messages, count)) {
      const bool is_queued =
          sends != 0 ? HEADRACE_BKCL(bkcl_send, context(on), data, bytes, peer, BKCL_UINT8, stream)
                     : HEADRACE_BKCL(bkcl_recv, context(on), data, bytes, peer, BKCL_UINT8, stream);
      if (!is_queued) break;
    }
    // The group is always ended. An open group would absorb this thread's later calls, including
    // the framework's.
    HEADRACE_BKCL(bkcl_group_end, );
  });
}

hr_status broadcast(int32_t device, hr_communicator on, hr_stream stream, void* data, size_t bytes,
                    int32_t root) {
  return on_device(device, [&](Calls& calls) {
    HEADRACE_BKCL(bkcl_broadcast, context(on), data, data, bytes, BKCL_UINT8, root, stream);
  });
}

hr_status all_gather(int32_t device, hr_communicator on, hr_stream stream, void* dst,
                     const void* src, size_t bytes_of_each) {
  return on_device(device, [&](Calls& calls) {
    HEADRACE_BKCL(bkcl_all_gather, context(on), src, bytes_of_each, dst, BKCL_UINT8, stream);
  });
}

hr_status all_reduce(int32_t device, hr_communicator on, hr_stream stream, const hr_reduction* of) {
  return on_device(device, [&](Calls& calls) {
    HEADRACE_BKCL(bkcl_all_reduce, context(on), of->src, of->dst, of->count, *type_of(of->element),
                  operator_of(of->op), stream);
  });
}

hr_status reduce(int32_t device, hr_communicator on, hr_stream stream, const hr_reduction* of,
                 int32_t root) {
  return on_device(device, [&](Calls& calls) {
    HEADRACE_BKCL(bkcl_reduce, context(on), of->src, of->dst, of->count, *type_of(of->element),
                  operator_of(of->op), root, stream);
  });
}

hr_status reduce_scatter(int32_t device, hr_communicator on, hr_stream stream,
                         const hr_reduction* of) {
  return on_device(device, [&](Calls& calls) {
    HEADRACE_BKCL(bkcl_reduce_scatter, context(on), of->src, of->dst, of->count,
                  *type_of(of->element), operator_of(of->op), stream);
  });
}

constexpr hr_collectives table{
    .size = sizeof(hr_collectives),
    .abi = HR_COLLECTIVES_ABI,
    .name = "BKCL",
    .backend = "xpu",
    .last_error = []() -> const char* { return last_failure; },
    .ticket = issue_ticket,
    .open = open_context,
    .close = close_context,
    .abort = abort_context,
    .exchange = exchange,
    .broadcast = broadcast,
    .all_gather = all_gather,
    .reduces = reduces,
    .all_reduce = all_reduce,
    .reduce = reduce,
    .reduce_scatter = reduce_scatter,
};

}  // namespace

const hr_collectives* headrace_collectives() { return &table; }
