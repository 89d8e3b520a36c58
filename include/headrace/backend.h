/* The whole contract between the runtime and a kind of device, in plain C.
 *
 * A back end is mechanism only: what waits for what, how long memory lives and how copies are cut
 * are decided above this table. Every call may come from any thread, and leaves that thread's
 * vendor state (current device, capture mode) as it found it. No call waits for queued work unless
 * it says so. tests/conformance holds each back end to these rules.
 */
#ifndef HEADRACE_BACKEND_H
#define HEADRACE_BACKEND_H

/* NOLINTBEGIN(modernize-*, performance-enum-size): this header is C. */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__CUDACC__) || defined(__HIP__)
#define HR_INLINE static inline __host__ __device__
#else
#define HR_INLINE static inline
#endif

/* Lets a table in C++ leave out an entry that came after it was written, with no warning. */
#ifdef __cplusplus
#define HR_ABSENT = nullptr
#else
#define HR_ABSENT
#endif

/* This changes when an entry changes its meaning. New entries go at the end, and `size` tells the
 * runtime which of them a table has. */
#define HR_BACKEND_ABI 1

typedef enum hr_status {
  HR_OK = 0,
  HR_NOT_READY,     /* from event_query alone, and no failure */
  HR_UNAVAILABLE,   /* no driver, no device, or a forked child that cannot use them */
  HR_OUT_OF_MEMORY, /* the device stays usable */
  HR_DEVICE_LOST,   /* a fault: every later call on the device gives this, with the first cause */
  HR_FAILED
} hr_status;

/* The vendor's own handle, so that a framework's stream can be passed as it is. May be null. */
typedef void* hr_stream;
/* These handles are opaque to everything but their back end. */
typedef void* hr_event;
typedef void* hr_graph;

#define HR_BOX_AXES 4

/* A strided copy: `run` contiguous bytes at each point of a grid of `rank` axes, outermost first.
 * Strides are in bytes and may be negative; the source's may be zero. Nothing is aligned, no box is
 * empty, and no byte that a batch writes is read or written elsewhere in that batch. */
typedef struct hr_box {
  void* dst;
  const void* src;
  uint64_t run;
  uint64_t rank;
  uint64_t extent[HR_BOX_AXES];
  int64_t dst_stride[HR_BOX_AXES];
  int64_t src_stride[HR_BOX_AXES];
} hr_box;

/* Which ends of a copy are device memory. On a device, a host end is always pinned. */
typedef enum hr_direction { HR_WITHIN_DEVICE, HR_TO_HOST, HR_FROM_HOST } hr_direction;

/* Device memory. For `fingerprint`, its address and size are multiples of 16. */
typedef struct hr_span {
  const void* data;
  uint64_t bytes;
} hr_span;

/* A span's fingerprint is the wrapping sum of this term over its 8-byte words. The index makes it
 * depend on position, and the sum lets any number of threads add the terms in any order. Ranks
 * compare fingerprints to find equal tensors, so the term mixes fully, as SplitMix64 does: small
 * integers would cancel in a nearly linear function. */
HR_INLINE uint64_t hr_fingerprint_term(uint64_t word, uint64_t index) {
  uint64_t mixed = word ^ ((index + 1) * 0x9E3779B97F4A7C15ULL);
  mixed = (mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9ULL;
  mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EBULL;
  return mixed ^ (mixed >> 31);
}

/* A span's hash has 128 bits. It decides whether a tensor has changed, so it is stronger than a
 * fingerprint, and it is stored, so it must never change. It is not a cryptographic hash.
 *
 * The span is padded with zeros to whole blocks of HR_HASH_ROWS rows. A row has HR_HASH_COLUMNS
 * columns of two 8-byte words. Each column of a block is reduced to four sums, as in UMAC's NH with
 * a Toeplitz key: sum j adds hr_hash_product(word, hr_hash_key(2 * (row + j) + w)) for the word w
 * of each row. Two different columns have the same sums for one random key in 2^128, whatever the
 * difference is. With the columns of all blocks numbered from 0, column c then gives the terms
 * hr_hash_term(sum 0, sum 1, 2 * c) and hr_hash_term(sum 2, sum 3, 2 * c + 1). Each half of the
 * hash is the wrapping sum of that half of all terms. */
typedef struct hr_hash {
  uint64_t low;
  uint64_t high;
} hr_hash;

#define HR_HASH_ROWS 64
#define HR_HASH_COLUMNS 4
#define HR_HASH_BLOCK_BYTES 4096

HR_INLINE uint64_t hr_hash_key(uint64_t index) { return hr_fingerprint_term(0, index); }

HR_INLINE uint64_t hr_hash_product(uint64_t word, uint64_t key) {
  const uint32_t low = (uint32_t)word + (uint32_t)key;
  const uint32_t high = (uint32_t)(word >> 32) + (uint32_t)(key >> 32);
  return (uint64_t)low * high;
}

/* This is Philox4x32-10, a different permutation of 128 bits for each index. */
HR_INLINE hr_hash hr_hash_term(uint64_t low, uint64_t high, uint64_t index) {
  uint32_t key0 = (uint32_t)index;
  uint32_t key1 = (uint32_t)(index >> 32);
  for (int round = 0; round < 10; ++round) {
    const uint64_t product0 = (uint64_t)(uint32_t)low * 0xD2511F53U;
    const uint64_t product1 = (uint64_t)(uint32_t)high * 0xCD9E8D57U;
    low = ((product1 << 32) | (product1 >> 32)) ^ (low >> 32) ^ key0;
    high = ((product0 << 32) | (product0 >> 32)) ^ (high >> 32) ^ key1;
    key0 += 0x9E3779B9U;
    key1 += 0xBB67AE85U;
  }
  const hr_hash term = {low, high};
  return term;
}

typedef struct hr_backend {
  size_t size; /* sizeof(hr_backend) as the back end saw it */
  uint32_t abi;
  const char* name;

  /* Returns why this thread's last call failed. The text is valid until the thread's next call. */
  const char* (*last_error)(void);
  /* The first call that the runtime makes; vendor libraries are opened here. */
  hr_status (*device_count)(int32_t* count);

  /* Memory. These may wait for the device, so the runtime keeps them off hot paths. */
  hr_status (*allocate)(int32_t device, size_t bytes, void** data);
  hr_status (*deallocate)(int32_t device, void* data);
  /* Makes whole pages of host memory usable in copies on every device of this back end. */
  hr_status (*pin)(int32_t device, void* data, size_t bytes);
  hr_status (*unpin)(int32_t device, void* data);
  /* Whether the whole range may be the host end of one copy, whoever pinned it. */
  hr_status (*is_pinned)(int32_t device, const void* data, size_t bytes, int32_t* pinned);

  /* Streams run their work in order, and are not ordered among themselves. A lower priority is more
   * urgent; it is a hint, and is clamped. Work queued on a destroyed stream still runs, and the
   * call may wait for it. */
  hr_status (*stream_create)(int32_t device, int32_t priority, hr_stream* stream);
  hr_status (*stream_destroy)(int32_t device, hr_stream stream);
  hr_status (*stream_synchronize)(int32_t device, hr_stream stream); /* blocks */
  /* Binds to the event's latest record, which may be on another device of this back end. */
  hr_status (*stream_wait)(int32_t device, hr_stream stream, hr_event event);

  /* An event is recorded before it is waited for, and again only once it has completed. */
  hr_status (*event_create)(int32_t device, hr_event* event);
  hr_status (*event_destroy)(int32_t device, hr_event event);
  hr_status (*event_record)(int32_t device, hr_event event, hr_stream stream);
  hr_status (*event_synchronize)(int32_t device, hr_event event); /* blocks, asleep */

  hr_status (*copy)(int32_t device, hr_stream stream, hr_direction direction, void* dst,
                    const void* src, size_t bytes);

  /* The rest may be null. Arrays are read before the call returns. */

  /* Gives HR_NOT_READY while an event is pending. Without it, or if it gives HR_UNAVAILABLE,
   * completion is seen only through event_synchronize, on a thread of the runtime. */
  hr_status (*event_query)(int32_t device, hr_event event);
  /* Queues a batch of strided copies. Without it, the runtime calls `copy` for each run, or
   * rearranges short runs on the host. */
  hr_status (*copy_boxes)(int32_t device, hr_stream stream, hr_direction direction,
                          const hr_box* boxes, size_t count);
  /* Writes each span's fingerprint to `sums`, which is pinned. Without it, or if an empty batch
   * gives HR_UNAVAILABLE, a fenced snapshot holds the caller's stream until it is on the host. */
  hr_status (*fingerprint)(int32_t device, hr_stream stream, const hr_span* spans, size_t count,
                           uint64_t* sums);
  /* Calls `function` in stream order. It may block and may call this table, so only a back end
   * whose streams are threads offers this. */
  hr_status (*call)(int32_t device, hr_stream stream, void (*function)(void*), void* argument);
  /* These allocate and free memory in stream order, with no wait for the device. Provide both or
   * neither. Other allocators can use freed memory once `stream` has been synchronised. Without
   * them, or if the first gives HR_UNAVAILABLE, the runtime uses `allocate`. */
  hr_status (*allocate_on)(int32_t device, hr_stream stream, size_t bytes, void** data) HR_ABSENT;
  hr_status (*deallocate_on)(int32_t device, hr_stream stream, void* data) HR_ABSENT;

  /* Provide all six graph entries or none. Without them, a replay queues the program's work afresh.
   *
   * A capturing stream records `copy`, `copy_boxes`, `event_record` and `stream_wait`, and runs
   * nothing. Another stream joins the capture by waiting for an event that was recorded in it; such
   * an event is afterwards only destroyed. No call on a stream or event outside a capture breaks
   * it, whoever began it. */
  hr_status (*is_capturing)(int32_t device, hr_stream stream, int32_t* capturing) HR_ABSENT;
  hr_status (*capture_begin)(int32_t device, hr_stream stream) HR_ABSENT;
  /* Calls `release` once the capture that `stream` is in, and the last replay of what is made from
   * it, are gone; never if this call fails. `release` neither blocks nor calls this table. */
  hr_status (*capture_retain)(int32_t device, hr_stream stream, void (*release)(void*),
                              void* argument) HR_ABSENT;
  /* Ends a capture on the stream that began it, which must by now wait for all the others. Even if
   * it fails, no stream is left capturing. Kernels keep their streams' priorities, if the vendor's
   * graphs support that. */
  hr_status (*capture_end)(int32_t device, hr_stream stream, hr_graph* graph) HR_ABSENT;
  /* Only one thread at a time uses each graph. A graph may be destroyed while it runs. */
  hr_status (*graph_launch)(int32_t device, hr_graph graph, hr_stream stream) HR_ABSENT;
  hr_status (*graph_destroy)(int32_t device, hr_graph graph) HR_ABSENT;

  /* Not zero if the vendor cannot queue a copy, so that `copy` waits for its stream and then for
   * the bytes. The runtime then calls it from threads of its own. The answer never changes. */
  int32_t (*copy_blocks)(int32_t device) HR_ABSENT;
  /* The NUMA node that the device is attached to, or -1 if that is not known. The runtime puts its
   * pinned memory there. */
  int32_t (*numa_node)(int32_t device) HR_ABSENT;
  /* Writes each span's hash to `hashes`, which is pinned. Without it, or if an empty batch gives
   * HR_UNAVAILABLE, an incremental save writes the device's tensors every time. */
  hr_status (*hash)(int32_t device, hr_stream stream, const hr_span* spans, size_t count,
                    hr_hash* hashes) HR_ABSENT;
} hr_backend;

/* A plug-in exports this function. The runtime calls it once, and copies the table. */
__attribute__((visibility("default"))) const hr_backend* headrace_backend(void);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif
