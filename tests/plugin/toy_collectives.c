/* The example device with collectives, for tests from Python. Messages go through files in the
 * folder that TOY_MAILBOX names. While `toy_is_busy` is set, no event is seen to be reached, as
 * when the host runs ahead of a device. */
#include <headrace/collectives.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

#define headrace_backend example_backend
#include "../../examples/plugin/toy.c"
#undef headrace_backend

atomic_int toy_is_busy;

static hr_status wait_while_busy(int32_t device, hr_event event) {
  while (toy_is_busy) usleep(1000);
  return HR_OK;
}

const hr_backend* headrace_backend(void) {
  static hr_backend table;
  table = *example_backend();
  table.event_synchronize = wait_while_busy;
  return &table;
}

struct communicator {
  long name; /* from its ticket */
  int rank;
  int counts[2]; /* of messages received and sent, between two ranks */
};

static hr_status issue_ticket(int32_t device, void* ticket) {
  static atomic_int issued;
  const long name = (1000L * getpid()) + issued++;
  memcpy(ticket, &name, sizeof name);
  return HR_OK;
}

static hr_status open_communicator(int32_t device, const void* ticket, int32_t rank, int32_t ranks,
                                   hr_communicator* opened) {
  struct communicator* made = calloc(1, sizeof *made);
  if (made == NULL) return fail(HR_OUT_OF_MEMORY, "out of memory");
  memcpy(&made->name, ticket, sizeof made->name);
  made->rank = rank;
  *opened = made;
  return HR_OK;
}

static hr_status carry(struct communicator* on, const hr_message* message) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%ld, from %d, number %d", getenv("TOY_MAILBOX"), on->name,
           message->sends ? on->rank : message->peer, on->counts[message->sends]++);
  for (size_t moved = 0; moved < message->bytes; usleep(1000)) {
    FILE* file = fopen(path, message->sends ? "w" : "a+");
    if (file == NULL) return fail(HR_FAILED, "cannot open the mailbox");
    moved = message->sends ? fwrite(message->data, 1, message->bytes, file)
                           : fread(message->data, 1, message->bytes, file);
    if (fclose(file) != 0) return fail(HR_FAILED, "cannot write to the mailbox");
  }
  return HR_OK;
}

static hr_status exchange(int32_t device, hr_communicator on, hr_stream stream,
                          const hr_message* messages, size_t count) {
  for (int sends = 1; sends >= 0; --sends) {
    for (size_t i = 0; i < count; ++i) {
      if (messages[i].sends == sends && carry(on, &messages[i]) != HR_OK) return HR_FAILED;
    }
  }
  return HR_OK;
}

const hr_collectives* headrace_collectives(void) {
  static const hr_collectives table = {
      .size = sizeof(hr_collectives),
      .abi = HR_COLLECTIVES_ABI,
      .name = "toy collectives",
      .backend = "toy",
      .last_error = last_error,
      .ticket = issue_ticket,
      .open = open_communicator,
      .close = deallocate,
      .abort = deallocate,
      .exchange = exchange,
  };
  return &table;
}
