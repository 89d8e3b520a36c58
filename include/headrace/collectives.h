/* This file is the C interface between a group and a device's collective library.
 *
 * A plug-in fills in the table `hr_collectives`, whose functions only move and reduce data. The
 * group orders calls, applies timeouts, identifies failed ranks, and builds any collective that the
 * table leaves out.
 *
 * Any thread may call a function, which must leave that thread's current device unchanged. A
 * communicator gets one call at a time, and gets collectives in the same order on every rank. A
 * collective is enqueued on `stream`, and must not wait for the stream or for other ranks. All
 * buffers are device memory, and none is empty.
 */
#ifndef HEADRACE_COLLECTIVES_H
#define HEADRACE_COLLECTIVES_H

/* NOLINTBEGIN(modernize-*, performance-enum-size): this header is C. */
#include "headrace/backend.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The ABI number changes only when an entry changes its meaning. New entries are added at the end,
 * and `size` shows which of them a plug-in has. */
#define HR_COLLECTIVES_ABI 1

#define HR_TICKET_BYTES 1024

typedef void* hr_communicator;

typedef enum hr_element {
  HR_U8,
  HR_I8,
  HR_U32,
  HR_I32,
  HR_U64,
  HR_I64,
  HR_F16,
  HR_BF16,
  HR_F32,
  HR_F64
} hr_element;

/* Integers wrap, and are never averaged. HR_MIN and HR_MAX give NaN if any input is NaN. */
typedef enum hr_operator { HR_SUM, HR_PRODUCT, HR_MIN, HR_MAX, HR_AVERAGE } hr_operator;

typedef struct hr_reduction {
  void* dst; /* It may be `src`, or for reduce_scatter this rank's part of `src`. */
  const void* src;
  size_t count; /* This counts the elements of one result. All elements are aligned. */
  hr_element element;
  hr_operator op;
} hr_reduction;

/* Describes one send or receive. Both ends give the same size. */
typedef struct hr_message {
  void* data;
  size_t bytes;
  int32_t peer;
  int32_t sends;
} hr_message;

typedef struct hr_collectives {
  size_t size; /* Set this to sizeof(hr_collectives). */
  uint32_t abi;
  const char* name;    /* Errors use this name for the library. */
  const char* backend; /* This names the back end whose tensors the library moves. */

  /* Returns why this thread's last call failed. The text must stay valid until its next call. */
  const char* (*last_error)(void);

  /* Writes a new unique id, like NCCL's, into a zeroed buffer of HR_TICKET_BYTES. One rank calls
   * this, and every rank passes the result to `open`. */
  hr_status (*ticket)(int32_t device, void* ticket);
  /* Opens a communicator. It runs on its own thread, and may block until all ranks call it. */
  hr_status (*open)(int32_t device, const void* ticket, int32_t rank, int32_t ranks,
                    hr_communicator* communicator);
  /* One of these is a communicator's last call, and either may block. `close` is called once all
   * its work has ended. `abort` must end that work, whatever the other ranks do, and is also called
   * after a `close` that has failed. */
  hr_status (*close)(int32_t device, hr_communicator communicator);
  hr_status (*abort)(int32_t device, hr_communicator communicator);

  /* Enqueues sends and receives that must progress together. There is at most one in each
   * direction for each peer. */
  hr_status (*exchange)(int32_t device, hr_communicator communicator, hr_stream stream,
                        const hr_message* messages, size_t count);

  /* The remaining entries may be null. */

  /* If either of these is null, `exchange` is used. `src` may be this rank's part of `dst`. */
  hr_status (*broadcast)(int32_t device, hr_communicator communicator, hr_stream stream, void* data,
                         size_t bytes, int32_t root) HR_ABSENT;
  hr_status (*all_gather)(int32_t device, hr_communicator communicator, hr_stream stream, void* dst,
                          const void* src, size_t bytes_of_each) HR_ABSENT;

  /* Provide all of these three, or none. `reduces` says whether a reduction is supported, and must
   * give the same answer on every rank. An unsupported reduction is built from supported ones, or
   * done on the host. `reduce` gets a `dst` only on the root. */
  int32_t (*reduces)(hr_element element, hr_operator op) HR_ABSENT;
  hr_status (*all_reduce)(int32_t device, hr_communicator communicator, hr_stream stream,
                          const hr_reduction* reduction) HR_ABSENT;
  hr_status (*reduce)(int32_t device, hr_communicator communicator, hr_stream stream,
                      const hr_reduction* reduction, int32_t root) HR_ABSENT;
  /* If this is null, `reduce` is called once for each rank. */
  hr_status (*reduce_scatter)(int32_t device, hr_communicator communicator, hr_stream stream,
                              const hr_reduction* reduction) HR_ABSENT;

  /* Returns a failure that has occurred outside any call. It must not block. */
  hr_status (*check)(int32_t device, hr_communicator communicator) HR_ABSENT;
} hr_collectives;

/* A plug-in exports this function. The table that it returns is copied. */
__attribute__((visibility("default"))) const hr_collectives* headrace_collectives(void);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif
